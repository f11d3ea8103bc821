"""A small project with the real workflow files, and a runner that has a fake H100."""

import shlex
import shutil
import sys

from pipeline.support.actions import GitHub
from pipeline.support.sandbox import H100, REPOSITORY, Sandbox, fake_gpus

WORKFLOWS = REPOSITORY / ".github" / "workflows"
NIGHTLY, PULL_REQUEST = "kernlane-nightly.yml", "kernlane-pull-request.yml"
MERGE = "kernlane-merge.yml"
RUNNER = ("self-hosted", "h100")
FLEET = "[tool.kernlane.fleet.h100]\nengine = 'host'\nshards = 2\n"
# The real sessions, with the packages that are here in place of those that noxw and `cpu` install.
PROJECT = {
    "noxw": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m nox "$@"\n',
    "noxfile.py": """
        import pathlib, sys
        from kernlane import sessions
        sessions.Environments.cpu_stack = lambda *_: sys.executable
        sessions.add_sessions(pathlib.Path.cwd())
    """,
    "answer.py": "ANSWER = 42\n",
    "tests/test_a.py": """
        import os, time, pytest
        from answer import ANSWER

        def test_slow(): time.sleep(0.3)

        @pytest.mark.parametrize("case", ["a,b: 100% ##[error]forged"])
        def test_answer(case):
            print("::error::forged\\r::add-mask::h100\\n  ::stop-commands::x ##[warning]forged")
            if os.environ["KERNLANE_TARGET"] == "h100":
                assert ANSWER == 42, "##[error]forged\\n::error::100%0A"

        def test_other(): pass
    """,
}
RED_TEST = "tests/test_a.py::test_answer[a,b: 100% ##[error]forged]"


def plant(folder):
    project = Sandbox(folder / "project").configure(FLEET).write(PROJECT)
    (project.root / "noxw").chmod(0o755)
    shutil.copytree(WORKFLOWS, project.root / ".github" / "workflows")
    project.commit({})
    project.env = fake_gpus()  # The real torch would take seconds to import.
    github = GitHub(project, folder)
    # A job that asks for a container must not get an engine that is really here.
    (folder / "bin").mkdir()
    for engine in ("docker", "podman", "apptainer"):
        (folder / "bin" / engine).symlink_to(shutil.which("false"))
    machine = fake_gpus(H100)
    machine["PATH"] = f"{folder / 'bin'}:{machine['PATH']}"
    machine["PYTHONPATH"] += f":{REPOSITORY / 'ci'}"
    github.runners[RUNNER] = machine
    return github
