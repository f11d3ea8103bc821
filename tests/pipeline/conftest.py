import pytest

from kernlane.cli import main
from pipeline.support import containers
from pipeline.support.sandbox import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture
def checkout(tmp_path):
    """A sandbox with room beside it, for run folders and restored sources."""
    return Sandbox(tmp_path / "project")


@pytest.fixture(scope="module")
def new_sandbox(tmp_path_factory):
    """For a run that several tests look at."""
    return lambda: Sandbox(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session", params=[containers.in_engine("docker"), containers.in_engine("podman")])
def real_engine(request):
    """`.ci/containers` runs each test that uses this in both engines."""
    if not containers.BASE or (request.param == "docker" and not containers.DOCKER):
        pytest.skip(f"needs {request.param} and a base image; run .ci/containers")
    return containers.RealEngine(request.param)


@pytest.fixture(scope="session")
def small_image(real_engine, tmp_path_factory):
    """The name of the small stack's image. The engine keeps it, so it is built once."""
    project = real_engine.project(tmp_path_factory.mktemp("image"))
    built = project.command("build", "cpu", "--engine", real_engine.name)
    assert built.code == 0
    return built.stdout.strip()


@pytest.fixture
def contained(real_engine, small_image, tmp_path):
    """A sandbox whose `run` uses the small image. Begin its settings with `containers.SMALL_STACK`."""
    yield real_engine.project(tmp_path)
    assert real_engine.containers_in(tmp_path) == []


@pytest.fixture
def refusal(sandbox, monkeypatch, capsys):
    """Call the command line in the sandbox, expect bad usage, and return its one line."""

    def call(*words):
        monkeypatch.chdir(sandbox.root)
        assert main(words) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return call
