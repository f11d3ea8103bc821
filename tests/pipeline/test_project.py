"""The shape of the repository: who imports whom, what the wheel holds, and the nox sessions."""

import ast
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import distribution, distributions
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from kernlane.config.settings import load_project
from kernlane.config.targets import load_table
from kernlane.sessions import Environments
from kernlane.util.installation import dependencies, version
from pipeline.support.sandbox import H100, REPOSITORY, fake_gpus

PIPELINE = REPOSITORY / "ci" / "kernlane"
GPU_STACK = {"torch", "triton", "numpy"}
BUILD = [sys.executable, "-m", "hatchling", "build", "-t"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def importers(root, packages):
    """The files under `root` that import any of these packages."""
    files = list(root.rglob("*.py"))
    assert files
    return {
        str(f.relative_to(root)) for f in files if any(name.split(".")[0] in packages for name in imports(f))
    }


def modules_loaded_by(sandbox, module):
    stdout, stderr = sandbox.python("-c", f"import sys, {module}; print(*sys.modules)").communicate()
    assert module in stdout.split(), stderr
    return set(stdout.split())


@pytest.mark.parametrize(
    ("root", "forbidden"),
    [
        ("ci", {"kernlane_kernels", "kernlane_refs"}),
        ("kernels", {"kernlane", "kernlane_refs"}),
        ("refs", {"kernlane", "kernlane_kernels", "triton"}),
    ],
)
def test_pipeline_kernels_and_references_import_none_of_each_other(root, forbidden):
    assert importers(REPOSITORY / root, forbidden) == set()


def test_the_host_side_needs_neither_the_gpu_stack_nor_the_test_side(sandbox):
    assert all(file.startswith("testing/") for file in importers(PIPELINE, GPU_STACK | {"pytest"}))
    assert not modules_loaded_by(sandbox, "kernlane.cli") & (GPU_STACK | {"kernlane.testing"})


def test_the_plugin_needs_neither_the_gpu_stack_nor_the_hosts_libraries(sandbox):
    host_libraries = {"jinja2", "psutil", "pynvml", "rich"}
    assert not modules_loaded_by(sandbox, "kernlane.testing.plugin") & (GPU_STACK | host_libraries)


def test_one_module_calls_nvml():
    assert importers(PIPELINE, {"pynvml"}) == {"preflight/nvml.py"}


def test_files_that_mypy_spares_hold_only_device_code():
    files = [*(REPOSITORY / "kernels").rglob("_kernel*.py"), *(REPOSITORY / "kernels").rglob("_device*.py")]
    nodes = [node for file in files for node in ast.parse(file.read_text()).body]
    definitions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert definitions
    compiled = ("triton.jit", "gluon.jit", "gluon.constexpr_function")
    decorators = [(node.name, "".join(map(ast.unparse, node.decorator_list))) for node in definitions]
    assert [name for name, decorator in decorators if not decorator.startswith(compiled)] == []


@pytest.fixture(scope="module")
def sdist(new_sandbox, tmp_path_factory):
    """Unpacked, and made a git repository."""
    pytest.importorskip("hatchling")
    built = tmp_path_factory.mktemp("built")
    subprocess.run([*BUILD, "sdist", "-d", built], cwd=REPOSITORY, check=True)
    source = new_sandbox()
    with tarfile.open(next(built.glob("*.tar.gz"))) as archive:
        archive.extractall(built, filter="data")
    shutil.copytree(next(built.glob("*/")), source.root, dirs_exist_ok=True)
    source.commit({})
    return source


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    built = tmp_path_factory.mktemp("built")
    subprocess.run([*BUILD, "wheel", "-d", built], cwd=sdist.root, check=True)
    return next(built.glob("*.whl"))


def test_the_wheel_holds_the_three_packages(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packages = {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name}
    assert packages == {"kernlane", "kernlane_kernels", "kernlane_refs"}


def test_the_wheel_ships_only_the_workflows_that_run_kernlane(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name.rpartition("/")[2] for name in archive.namelist() if "/workflows/" in name}
    assert shipped == {file.name for file in REPOSITORY.glob(".github/workflows/kernlane*.yml")}


def link_with_dependencies(requirements, site):
    """What pip would fetch for these, taken from the packages that are here."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = distribution(requirement.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
            link_with_dependencies(found.requires or [], site)


def install(origin, venv):
    """A new environment, with kernlane, what it declares that it needs, and nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run(
        [*pip, "--no-compile", "--ignore-installed", "--prefix", venv, origin], env=env, check=True
    )
    (installed,) = distributions(path=[str(site)])
    link_with_dependencies(installed.requires, site)
    return site


def call(project, *words, venv):
    env = project.environment() | {"PATH": f"{venv / 'bin'}:{os.defpath}"}
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "PYTEST_PLUGINS"):
        env.pop(name, None)
    done = subprocess.run(["python", *words], cwd=project.root, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode


ANOTHER_REPOSITORY = {
    "pyproject.toml": "[project]\nname = 'ops'\n[tool.pytest.ini_options]\naddopts = '--strict-markers'\n",
    "src/ops/__init__.py": "def double(x): return 2 * x",
    "tests/conftest.py": "import ops, pytest\n@pytest.fixture\ndef four(): return ops.double(2)",
    "tests/test_ops.py": """
        import importlib.util, unittest
        def test_double(four): assert four == 4
        def test_wrong(four): assert four == 5
        class Bare(unittest.TestCase):
            def test_no_torch(self): self.assertIsNone(importlib.util.find_spec("torch"))
    """,
    "check.py": "import ops\nassert ops.double(1) == 2",
    "check.sh": "exit 3",
}


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_adopts_and_runs_another_repository(kind, wheel, sdist, checkout, tmp_path):
    venv, repository = tmp_path / "venv", f"git+{sdist.root.as_uri()}"
    site = install(wheel if kind == "wheel" else repository, venv)
    checkout.commit(ANOTHER_REPOSITORY)
    assert (
        subprocess.check_output([venv / "bin" / "python", "-I", "-m", "kernlane", "--version"], text=True)
        == f"kernlane {version()}\n"
    )
    assert call(checkout, venv / "bin" / "kernlane", "init", "h100", venv=venv) == 0
    origins = {
        "wheel": f"{wheel.as_uri()}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}",
        "git": f"{repository}@{sdist.git('rev-parse', 'HEAD')}",
    }
    assert f'KERNLANE = "{origins[kind]}"' in checkout.lines("noxfile.py")
    for name in ("noxw", ".github/workflows/kernlane.yml"):
        assert (checkout.root / name).read_bytes() == (REPOSITORY / name).read_bytes()

    run = ["run", "cpu", "tests", "--script", "check.py", "--script", "check.sh", "--workers", "1"]
    assert call(checkout, "-m", "kernlane", *run, venv=venv) == 1
    tests = json.loads((checkout.root / "results/cpu/matrix.json").read_text())["tests"]
    assert {test: row["cpu"]["state"] for test, row in tests.items()} == {
        "tests/test_ops.py::test_double": "passed",
        "tests/test_ops.py::test_wrong": "failed",
        "tests/test_ops.py::Bare::test_no_torch": "passed",
        "check.py": "passed",
        "check.sh": "failed",
    }

    if kind == "wheel":  # On a runner, the noxfile has to fetch kernlane itself.
        shutil.rmtree(site / "kernlane")
        link_with_dependencies(["nox", "pip"], site)
        assert call(checkout, "-m", "nox", "-s", "matrix", venv=venv) == 1
        assert json.loads((checkout.root / "results/matrix.json").read_text())["tests"].keys() == tests.keys()
        declared = (
            "import sys; sys.path.insert(0, '.nox/kernlane'); from kernlane.util.installation import *; "
        )
        assert (
            call(checkout, "-c", f"{declared}assert {{*dependencies()}} == {set(dependencies())}", venv=venv)
            == 0
        )


def nox(sandbox, *words):
    process = sandbox.python("-m", "nox", "--noxfile", REPOSITORY / "noxfile.py", *words)
    stdout, stderr = process.communicate()
    print(stdout, stderr)
    return process.returncode, stdout


def test_every_gpu_target_has_its_sessions(sandbox):
    sessions = {
        session["session"] for session in json.loads(nox(sandbox, "--list", "--json", "-k", "not none")[1])
    }
    cards = [row.name for row in load_table().targets.values() if row.gpu]
    assert sessions >= {f"{verb}-{card}" for verb in ("gpu", "compile") for card in cards} | {"cpu", "matrix"}


def test_a_gpu_session_fails_on_the_wrong_machine_and_says_why(sandbox):
    sandbox.env = fake_gpus(H100)
    code, stdout = nox(sandbox, "-s", "gpu-b200", "--", "--engine", "host", "--out", sandbox.root / "out")
    assert code != 0
    assert "b200: needs an NVIDIA B200 (compute capability 10.0), found 1 x NVIDIA H100" in stdout


def test_the_cpu_stack_has_what_the_interpreter_and_the_project_need_and_is_installed_once(sandbox):
    sandbox.configure("requirements = 'extra.txt'\nstacks.cpu.torch = '9.9'")
    sandbox.write({"extra.txt": "einops", ".nox/cpu-stack/bin/python": "", ".nox/cpu-stack/bin/pip": ""})
    environments, calls = Environments(load_project(sandbox.root), (), None), []
    session = SimpleNamespace(run=lambda *words: calls.append(words))
    environments.cpu_stack(session)
    environments.cpu_stack(session)
    (words,) = calls
    assert {"torch==9.9", "numpy", *dependencies(), str(sandbox.root / "extra.txt")} <= set(words)
    sandbox.write({"extra.txt": "scipy"})
    environments.cpu_stack(session)
    assert calls == [words, words]
