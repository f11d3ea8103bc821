import pytest

from kernlane.cli import main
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


@pytest.fixture
def refusal(sandbox, monkeypatch, capsys):
    """Call the command line in the sandbox, expect bad usage, and return its one line."""

    def call(*words):
        monkeypatch.chdir(sandbox.root)
        assert main(words) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return call
