"""A stack's lock: a pip requirements file with hashes, and a header of comments.

The header pins the base image, lists the project's requirements that the lock was made from, and holds
the pinned packages that pip cannot check by hash.
"""

import re
from pathlib import Path

from kernlane.config.settings import Project
from kernlane.util.installation import docker_folder

LOCKS_FOLDER = "kernlane-locks"
SIGNATURE = "Written by `kernlane lock`."
BASE_PREFIX = "# base: "
REQUIRES_PREFIX = "# requires: "
UNHASHED_PREFIX = "# unhashed: "


def own_lock_path(project: Project, stack: str) -> Path:
    """Where the project keeps its lock, or would. A variant with requirements has one beside the stack's."""
    path = _stack_lock_path(project, stack)
    return path.with_stem(f"{path.stem}+{project.variant_name}") if project.variant.requirements else path


def lock_path(project: Project, stack: str) -> Path:
    """The project's own lock if it has one, and otherwise the one that comes with kernlane."""
    if (own := own_lock_path(project, stack)).exists():
        return own
    path = _stack_lock_path(project, stack)
    return path if path.exists() or project.table.stack(stack).lock else shipped_lock_path(stack)


def shipped_lock_path(stack: str) -> Path:
    return docker_folder() / "locks" / f"{stack}.txt"


def locked_versions(lock: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w.-]+)==([^\s;\\]+)", lock, re.MULTILINE))


def locked_base(lock: str, base: str) -> str:
    """`base`, with the digest that the lock has for it, if any."""
    pinned = re.search(rf"^{BASE_PREFIX}({re.escape(base)}@sha256:[0-9a-f]{{64}})$", lock, re.MULTILINE)
    return pinned[1] if pinned else base


def header_values(lock: str, prefix: str) -> list[str]:
    return [line.removeprefix(prefix) for line in lock.splitlines() if line.startswith(prefix)]


def _stack_lock_path(project: Project, stack: str) -> Path:
    return project.root / (project.table.stack(stack).lock or f"{LOCKS_FOLDER}/{stack}.txt")
