"""A stack's lock: a pip requirements file with hashes, whose header may pin the base image."""

import re
from pathlib import Path

from kernlane.config.settings import Project
from kernlane.util.installation import docker_folder

BASE_PREFIX = "# base: "


def lock_path(project: Project, stack: str) -> Path:
    own = project.table.stacks[stack].lock
    return project.root / own if own else docker_folder() / "locks" / f"{stack}.txt"


def locked_versions(lock: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w.-]+)==([^\s;\\]+)", lock, re.MULTILINE))


def locked_base(lock: str, base: str) -> str:
    """`base`, with the digest that the lock has for it, if any."""
    pinned = re.search(rf"^{BASE_PREFIX}({re.escape(base)}@sha256:[0-9a-f]{{64}})$", lock, re.MULTILINE)
    return pinned[1] if pinned else base
