"""Everything that an image is made from. Its name is the hash of that."""

import hashlib
import json
import platform
from dataclasses import dataclass

from kernlane.config.requirements import read_setting_file, requirement_lines
from kernlane.config.settings import Project
from kernlane.engines.containers.lockfile import (
    REQUIRES_PREFIX,
    SIGNATURE,
    UNHASHED_PREFIX,
    header_values,
    lock_path,
    locked_base,
    locked_versions,
    shipped_lock_path,
)
from kernlane.util.errors import UsageError
from kernlane.util.installation import docker_folder
from kernlane.util.text import say


@dataclass(frozen=True)
class Recipe:
    stack: str
    base: str | None  # A project's own Dockerfile may name its base itself.
    architecture: str
    context: dict[str, str]  # The text of each file that the build sees.

    @property
    def name(self) -> str:
        inputs = json.dumps([self.base, self.architecture, self.context], sort_keys=True)
        return f"kernlane-{self.stack}:{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"


def read_recipe(project: Project, name: str, base_image: str | None) -> Recipe:
    stack, architecture = project.table.stack(name), platform.machine()
    where = f"[tool.kernlane.stacks.{name}]"
    if architecture not in stack.architectures:
        raise UsageError(f"the {name} stack is not built for {architecture}; choose another with --stack")
    if not (base_image or stack.base or stack.dockerfile):
        raise UsageError(f"the {name} stack has no base image; pass --base-image, or set base in {where}")
    dockerfile = project.root / stack.dockerfile if stack.dockerfile else docker_folder() / "Dockerfile"
    lock = _read_lock(project, name)
    context = {
        "Dockerfile": read_setting_file(dockerfile, f"dockerfile in {where}"),
        "lock.txt": lock,
        "requirements.txt": _beyond_the_lock(project, name, lock),
    }
    return Recipe(name, base_image or (stack.base and locked_base(lock, stack.base)), architecture, context)


def _read_lock(project: Project, name: str) -> str:
    stack, path = project.table.stack(name), lock_path(project, name)
    if not stack.lock and not path.exists():
        if stack.dockerfile:
            return ""  # That Dockerfile brings its packages in its own way.
        raise UsageError(f"the {name} stack has no lock; write one with `kernlane lock {name}`")
    lock = read_setting_file(path, f"lock in [tool.kernlane.stacks.{name}]")
    if departures := stack.departures(locked_versions(lock)):
        raise UsageError(f"{path} has {departures[0]}; refresh it with `kernlane lock {name}`")
    return lock


def _beyond_the_lock(project: Project, name: str, lock: str) -> str:
    """The requirements file that the build installs after the lock."""
    wanted, path = requirement_lines(project), lock_path(project, name)
    has_own_dockerfile = bool(project.table.stack(name).dockerfile)
    if SIGNATURE in lock and path != shipped_lock_path(name):
        if changed := set(wanted) ^ set(header_values(lock, REQUIRES_PREFIX)):
            raise UsageError(
                f"{path} is for other requirements, starting at {min(changed)!r}; "
                f"refresh it with `kernlane lock {name}`"
            )
        if not has_own_dockerfile:
            return "".join(f"{line}\n" for line in header_values(lock, UNHASHED_PREFIX))
    elif wanted and not has_own_dockerfile:
        say(f"warning: the project's requirements are not pinned in the image; run `kernlane lock {name}`")
    if project.settings.requirements and not project.variant.requirements:
        return read_setting_file(project.root / project.settings.requirements, "tool.kernlane.requirements")
    return "".join(f"{line}\n" for line in wanted)
