"""Real Docker and Podman, with the shipped Dockerfile and no torch. `.ci/containers` sets them up."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from pipeline.support.sandbox import REPOSITORY, Sandbox

BASE = os.environ.get("KERNLANE_TEST_BASE_IMAGE")
DOCKER = os.environ.get("KERNLANE_TEST_DOCKER")  # The folder of a daemon that `.ci/dockerd` started.

SMALL_STACK = f'stacks.small = {{base = "{BASE}", lock = "small.txt"}}\ntargets.cpu.stack = "small"\n'
_PACKAGES = (
    "execnet",
    "iniconfig",
    "packaging",
    "pluggy",
    "pygments",
    "pytest",
    "pytest-xdist",
    "setuptools",
    "wheel",
)


def in_engine(name):
    """`.ci/containers` finds its tests by this id, and gives each engine a process of its own."""
    return pytest.param(name, id=f"in_{name}", marks=pytest.mark.xdist_group(name))


@dataclass(frozen=True)
class RealEngine:
    name: str

    @property
    def env(self):
        env = {"KERNLANE_CA_BUNDLE": os.getenv("KERNLANE_CA_BUNDLE", "")}
        if self.name == "docker":
            env |= {"DOCKER_HOST": f"unix://{DOCKER}/docker.sock", "DOCKER_CONFIG": f"{DOCKER}/client"}
            env["PATH"] = f"{DOCKER}/client/bin{os.pathsep}{os.environ['PATH']}"
        return env

    def __call__(self, *words):
        return subprocess.check_output([self.name, *words], text=True, env=os.environ | self.env).strip()

    def containers_in(self, folder):
        """Those of the runs under this folder, which their commands name."""
        commands = self("ps", "--all", "--no-trunc", "--format", "{{.Command}}").splitlines()
        return [command for command in commands if f"{folder}/" in command]

    def project(self, folder: Path):
        """A sandbox in `folder`/project, whose `cpu` target has the small stack and runs in this engine."""
        shipped = (REPOSITORY / "docker" / "locks" / "cpu.txt").read_text().replace("\\\n", "").splitlines()
        lock = [line for line in shipped if line.partition("==")[0] in _PACKAGES]
        project = Sandbox(folder / "project").configure(SMALL_STACK).write({"small.txt": "\n".join(lock)})
        project.engine = self.name
        project.env = self.env | {"XDG_CACHE_HOME": str(folder / "cache")}
        return project
