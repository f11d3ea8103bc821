"""The sessions that every project gets, and this one's own. Arguments after `--` go to the command."""

import os
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "ci"))

from kernlane.sessions import add_sessions  # noqa: E402

nox.options.default_venv_backend = "none"
nox.options.sessions = ["cpu"]

SHARED = add_sessions(ROOT, source_roots=[ROOT / "kernels", ROOT / "refs"], dependency_group="dev")
ENGINE_WHEELS = [
    "vllm==0.36.0",
    "sglang==1.0.1",
    "flash-linear-attention==0.6.2",
    "fla-core==0.6.2",
    "einops",
]


@nox.session
def tests(session: nox.Session) -> None:
    """Run the whole test suite."""
    python = SHARED.cpu_stack(session)
    SHARED.run(session, python, "pytest", "-n", "auto", "--dist", "loadfile", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Kill 200 runs at random, and check what resuming each one gives."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("ci", "tests"))
    session.run(SHARED.cpu_stack(session), "-m", "soak", *session.posargs, env={"PYTHONPATH": paths})


@nox.session
def planted(session: nox.Session) -> None:
    """Plant faults, and check that --changed-since misses none: `-- TARGET RUN_DIR`."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("ci", "tests"))
    session.run(SHARED.cpu_stack(session), "-m", "planted", *session.posargs, env={"PYTHONPATH": paths})


@nox.session
def engines(session: nox.Session) -> None:
    """Check our modules against the wheels of vLLM, SGLang and FLA. Name other versions after `--`."""
    python, sources = SHARED.cpu_stack(session), ROOT / ".nox" / "engines"
    wheels = {re.split("[=<>]", wheel)[0]: wheel for wheel in [*ENGINE_WHEELS, *session.posargs]}
    shutil.rmtree(sources, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        flags = "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"
        session.run(python, "-m", "pip", "download", *flags, *wheels.values())
        for wheel in map(zipfile.ZipFile, Path(folder).iterdir()):
            with wheel:
                wheel.extractall(sources, [name for name in wheel.namelist() if name.endswith(".py")])
    session.env["ENGINE_SOURCES"] = str(sources)
    SHARED.run(session, python, "pytest", *map(str, sorted(ROOT.glob("tests/engines/wheels_*.py"))))


@nox.session
def lint(session: nox.Session) -> None:
    """Check format, style, types and the direction of imports."""
    python = SHARED.cpu_stack(session)
    SHARED.run(session, python, "ruff", "format", "--check")
    SHARED.run(session, python, "ruff", "check", *session.posargs)
    SHARED.run(session, python, "mypy")
    session.run(Path(python).with_name("lint-imports"), "--no-cache", env={"PYTHONPATH": str(ROOT / "ci")})


@nox.session
def zizmor(session: nox.Session) -> None:
    """Audit the GitHub workflows, offline."""
    program = Path(SHARED.cpu_stack(session)).with_name("zizmor")
    session.run(program, "--offline", "--strict-collection", "--pedantic", ".github", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time the kernels beside their peers, on this machine's GPU and torch."""
    SHARED.with_local_torch(session, module="benchmarks")
