"""The nox sessions that every project gets. This imports none of kernlane's dependencies."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import nox

from kernlane.config.columns import BOUNDS, bench_column, can_sanitize, column_name, mutate_job
from kernlane.config.settings import Project, load_project
from kernlane.config.targets import Target
from kernlane.engines.containers.lockfile import own_lock_path, shipped_lock_path
from kernlane.util.errors import UsageError
from kernlane.util.installation import IMPORT_ROOT, dependencies
from kernlane.util.noxfiles import defines_session
from kernlane.util.typed_data import read_toml

__all__ = ["add_sessions"]

_PIPELINE_MODULES = ["jinja2", "psutil", "pynvml", "pytest", "rich", "xdist"]


@dataclass(frozen=True)
class Environments:
    """nox would give each session an environment, and a torch, of its own. These are shared."""

    project: Project
    source_roots: Sequence[Path]
    dependency_group: str | None

    @property
    def cpu_venv(self) -> Path:
        return self.project.root / ".nox" / "cpu-stack"

    def run(
        self, session: nox.Session, python: str, module: str, *arguments: str, site: Path | None = None
    ) -> None:
        """Run a module with kernlane and the source roots importable, installed or not."""
        paths = [IMPORT_ROOT, *self.source_roots, os.environ.get("PYTHONPATH"), site]
        env = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
        # A CI runner signals nox alone, which passes an interrupt on as SIGTERM and waits for the report.
        with contextlib.suppress(ValueError):  # Outside the main thread.
            for number in (signal.SIGINT, signal.SIGTERM):  # A background job inherits SIGINT as ignored.
                signal.signal(number, signal.default_int_handler)
        session.run(python, "-m", module, *arguments, env=env, interrupt_timeout=2, terminate_timeout=30)

    def cpu_stack(self, session: nox.Session) -> str:
        """The Python of the environment with the `cpu` stack and the project's packages."""
        project, venv = self.project, self.cpu_venv
        stack = project.stack_of("cpu")
        pins = project.table.stack(stack).pins
        # By version and not by hash, so that pip takes a CPU build of torch where it can find one.
        packages = [*(f"{name}=={pin}" for name, pin in pins.items()), *dependencies()]
        packages.append("numpy")  # Triton's interpreter imports it without declaring it.
        if "torch" in pins and "triton" not in pins:
            packages.append("triton")  # A CPU build of torch does not bring it.
        if self.dependency_group:
            pyproject = read_toml(project.root / "pyproject.toml")
            packages += nox.project.dependency_groups(pyproject, self.dependency_group)
        extras = project.root / project.settings.requirements if project.settings.requirements else None
        if extras and not extras.is_file():
            session.error(f"{extras} is no file; fix or remove tool.kernlane.requirements")
        python = venv / "bin" / "python"
        if not python.exists() or not (venv / "bin" / "pip").exists():
            session.run(sys.executable, "-m", "venv", "--clear", str(venv))
        if constraints := _locked_constraints(project, stack):
            (file := venv / f"locked-{hashlib.sha256(constraints).hexdigest()[:16]}.txt").write_bytes(
                constraints
            )
            packages += ["--constraint", str(file)]
        _install_once(session, str(python), venv, packages, extras)
        return str(python)

    def in_cpu_stack(self, session: nox.Session, *arguments: str) -> None:
        self.run(session, self.cpu_stack(session), "kernlane", *arguments, *session.posargs)

    def with_local_torch(self, session: nox.Session, *arguments: str, module: str = "kernlane") -> None:
        """Nothing is fetched unless the pipeline's own packages are absent."""
        python, site = python_with_torch(), None
        if not _has_modules(python, _PIPELINE_MODULES):
            site = self.project.root / ".nox" / "pipeline-packages"
            if not _has_modules(python, ["pip"]):  # As in an environment that uv made.
                session.error(f"{python} has no pip; install {' '.join(dependencies())} into it")
            _install_once(session, python, site, ["--upgrade", "--target", str(site), *dependencies()])
        self.run(session, python, module, *arguments, *session.posargs, site=site)


def add_sessions(
    root: Path, *, source_roots: Sequence[Path] = (), dependency_group: str | None = None
) -> Environments:
    """Add `cpu`, `gpu-TARGET`, `compile-TARGET`, `bench-TARGET` and the other commands' sessions.

    The `cpu` stack's environment also gets the packages of `dependency_group`, from pyproject.toml.
    Each variant adds sessions such as `gpu-h100-VARIANT`, for `cpu` and the fleet's cards. If the noxfile
    has a `lock`, `bench` or `mutate` of its own, ours is `kernlane-lock` and so on.
    """
    try:
        environments = Environments(load_project(root), source_roots, dependency_group)
    except UsageError as error:
        sys.exit(f"kernlane: {error}")
    cpu, local = environments.in_cpu_stack, environments.with_local_torch

    def matrix(session: nox.Session) -> None:
        inputs = [] if session.posargs and not session.posargs[0].startswith("-") else ["results"]
        local(session, "matrix", *inputs)

    def repro(session: nox.Session) -> None:
        # Where `cpu` or `compile-TARGET` has run, its packages are the ones to use again.
        used_cpu_stack = (environments.cpu_venv / "installed").exists() and not shutil.which("nvidia-smi")
        (cpu if used_cpu_stack else local)(session, "repro")

    def mutate(session: nox.Session) -> None:
        first = session.posargs[0].lower() if session.posargs else ""
        target = environments.project.table.targets.get(first)
        (local if target and target.has_card else cpu)(session, "mutate", *([] if target else ["cpu"]))

    _add("cpu", "Run the tests in Triton's interpreter, and print the matrix.", cpu, "run", "cpu")
    _add("fleet", "List the jobs of a workflow run.", local, "fleet")
    _add("matrix", "Join runs into one matrix: by default, all those under results/.", matrix)
    _add("repro", "Run one test of a run again: `-- RUN_DIR TEST_ID`.", repro)
    _add(_free_name(root, "lock"), "Pin the images' packages: `-- [STACK ...]`.", local, "lock")
    _add(_free_name(root, "bench"), "Time the benchmarks: `-- [TARGET] [--against REV]`.", local, "bench")
    _add(_free_name(root, "mutate"), "Test the tests with faulty kernels: `-- [TARGET] [--count N]`.", mutate)
    project = environments.project
    if BOUNDS not in project.settings.variants:  # Or that variant has the name.
        description = "Run the tests in the interpreter, and check each memory access."
        _add(f"cpu-{BOUNDS}", description, cpu, "run", "cpu", "--sanitize", BOUNDS)
    for target in project.table.targets.values():
        _add_for_card(environments, target, None)
    for target in dict.fromkeys(map(project.table.find, ["cpu", *project.settings.fleet])):
        description = f"Test the tests with faulty kernels, on {target.name}."
        _add(mutate_job(target.name), description, local if target.has_card else cpu, "mutate", target.name)
    for name, variant in project.settings.variants.items():
        if can_sanitize(project.table.find("cpu"), variant.sanitize):
            # A variant with other packages runs in an image, and needs no torch outside it.
            where = local if variant.stack or variant.requirements else cpu
            _add(
                f"cpu-{name}",
                f"Run the variant {name} in the interpreter.",
                where,
                "run",
                "cpu",
                "--variant",
                name,
            )
        for target in dict.fromkeys(map(project.table.find, project.settings.fleet)):
            _add_for_card(environments, target, name)
    return environments


def _free_name(root: Path, name: str) -> str:
    return f"kernlane-{name}" if name in nox.registry.get() or defines_session(root, name) else name


def _add_for_card(environments: Environments, target: Target, variant: str | None) -> None:
    card, column = target.name, column_name(target.name, variant=variant)
    words, how = ([card, "--variant", variant], f", as {variant}") if variant else ([card], "")
    sanitize = environments.project.settings.variants[variant].sanitize if variant else None
    if target.has_card and can_sanitize(target, sanitize):
        description = f"Run the tests on this machine's {card}{how}."
        _add(f"gpu-{column}", description, environments.with_local_torch, "run", *words)
    if target.has_card and environments.project.settings.bench and not sanitize:
        description = f"Time the benchmarks on this machine's {card}{how}."
        _add(bench_column(column), description, environments.with_local_torch, "bench", *words)
    if target.can_compile and not sanitize:
        description = f"Compile every kernel for {card}{how}, with no GPU."
        _add(f"compile-{column}", description, environments.in_cpu_stack, "compile", *words)


def _locked_constraints(project: Project, stack: str) -> bytes:
    """The versions in the project's own lock, without the hashes."""
    path = own_lock_path(project, stack)
    if path == shipped_lock_path(stack) or not path.is_file():
        return b""
    return b"\n".join(re.findall(rb"^[\w.-]+==[^\\\s]+(?: ;[^\\\r\n]*)?", path.read_bytes(), re.MULTILINE))


def python_with_torch() -> str:
    """nox's own Python, or where that has no torch, as under noxw, the one on PATH."""
    candidates = filter(None, [sys.executable, shutil.which("python3"), shutil.which("python")])
    return next((python for python in candidates if _has_modules(python, ["torch"])), sys.executable)


def _add(name: str, description: str, action: Callable[..., None], *arguments: str) -> None:
    def function(session: nox.Session) -> None:
        action(session, *arguments)

    function.__doc__ = description
    nox.session(name=name, venv_backend="none")(function)


def _has_modules(python: str, modules: list[str]) -> bool:
    check = f"from importlib.util import find_spec; raise SystemExit(not all(map(find_spec, {modules})))"
    return subprocess.call([python, "-c", check]) == 0


def _install_once(
    session: nox.Session, python: str, folder: Path, arguments: list[str], requirements: Path | None = None
) -> None:
    stamp, wanted = folder / "installed", "\n".join([os.path.realpath(python), *arguments]).encode()
    if requirements:
        arguments, wanted = (
            [*arguments, "--requirement", str(requirements)],
            wanted + requirements.read_bytes(),
        )
    if not stamp.exists() or stamp.read_bytes() != wanted:
        session.run(python, "-m", "pip", "install", "--disable-pip-version-check", *arguments)
        stamp.write_bytes(wanted)
