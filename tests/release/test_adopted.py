"""A project that an earlier `init` set up works after the upgrade: its noxfile, workflows and settings."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.support.actions import GitHub
from pipeline.support.sandbox import H100, REPOSITORY, fake_gpus
from release.sample import BROKEN_TEST, break_answer

PYTHON = shlex.quote(sys.executable)
# These two stand in for the downloads: of nox, and of the `cpu` stack. The packages here serve for both.
NOXW = f"""#!/bin/sh
mkdir -p .nox/cpu-stack/bin
cp stack-python .nox/cpu-stack/bin/python
touch .nox/cpu-stack/bin/pip
exec {PYTHON} -m nox "$@"
"""
STACK_PYTHON = f'#!/bin/sh\n[ "$2" = pip ] || exec {PYTHON} "$@"\n'


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    built = tmp_path_factory.mktemp("built")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", built]
    subprocess.run(build, cwd=REPOSITORY, check=True)
    return next(built.glob("*.whl"))


@pytest.fixture
def upgraded(project, wheel):
    """The one documented step of an upgrade is to change KERNLANE."""
    noxfile = (project.root / "noxfile.py").read_text()
    noxfile, count = re.subn(r"(?m)^KERNLANE = .*", f"KERNLANE = {str(wheel)!r}", noxfile)
    assert count == 1
    project.write({"noxfile.py": noxfile, "noxw": NOXW, "stack-python": STACK_PYTHON})
    (project.root / "stack-python").chmod(0o755)
    project.commit({})
    return project


def states(matrix, column):
    return {test: row[column]["state"] for test, row in matrix["tests"].items() if column in row}


def path_without_engines(path, folder):
    """A runner that has no engine installed tests on the host. One that is here would build an image."""
    folder.mkdir()
    for program in ("bash", "cp", "git", "mkdir", "touch"):
        (folder / program).symlink_to(shutil.which(program))
    engines = ("docker", "podman", "apptainer")
    kept = [place for place in path.split(":") if not any(Path(place, name).exists() for name in engines)]
    return ":".join([*kept, str(folder)])


def noxw(project, *words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(["./noxw", *words], cwd=project.root, env=project.environment(), **pipes)


def test_the_nightly_gives_the_old_states_and_continues_the_old_history(
    upgraded, stored, old_matrix, tmp_path
):
    break_answer(upgraded.root)
    upgraded.commit({})
    upgraded.env = fake_gpus()
    github = GitHub(upgraded, tmp_path)
    github.caches["kernlane-history-old"] = stored / "history"
    machine = github.runners["self-hosted", "h100"] = fake_gpus(H100)
    machine["PATH"] = path_without_engines(machine["PATH"], tmp_path / "bin")

    # The fake torch cannot compile, so that job has the next test.
    matrix = github.trigger("kernlane-nightly.yml", "schedule", inputs={"targets": "cpu gpu"}).matrix

    assert (matrix["verdict"], matrix["problems"]) == ("red", [])
    for column in ("cpu", "h100"):
        assert states(matrix, column) == states(old_matrix, column)
    assert [change for change in old_matrix["changes"] if change["trend"] != "slower"] == [
        {key: change[key] for key in ("trend", "where", "subject", "detail")} for change in matrix["changes"]
    ]


def test_the_compile_session_gives_the_old_states(upgraded, old_matrix):
    done = noxw(upgraded, "-s", "compile-h100", "--", "--workers", "1", "--out", "results")
    assert done.returncode == 0, done.stdout
    matrix = json.loads((upgraded.root / "results" / "matrix.json").read_text())
    assert states(matrix, "compile-h100") == states(old_matrix, "compile-h100")


def test_the_repro_session_reads_an_old_run(upgraded, stored):
    upgraded.env = fake_gpus(H100)
    done = noxw(upgraded, "-s", "repro", "--", stored / "runs" / "h100", BROKEN_TEST)
    assert done.returncode == 1
    assert "assert 41 == 42" in done.stdout


def test_plain_pytest_still_takes_the_plugin_and_its_markers(project):
    project.env = {"KERNLANE_TARGET": "cpu", "KERNLANE_SEED": "3", "TRITON_INTERPRET": "1"}
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    process = project.python(
        "-m", "pytest", "-p", "kernlane.testing.plugin", "--kernlane", "tests/test_needs.py"
    )
    assert "1 passed, 2 skipped" in project.finish(process).stdout
