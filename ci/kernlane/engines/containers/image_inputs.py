"""Everything that an image is made from. Its name is the hash of that."""

import hashlib
import json
import platform
from dataclasses import dataclass
from pathlib import Path

from kernlane.config.settings import Project
from kernlane.engines.containers.lockfile import lock_path, locked_base, locked_versions
from kernlane.util.errors import UsageError
from kernlane.util.installation import docker_folder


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
    extras = project.settings.requirements
    context = {
        "Dockerfile": _read(dockerfile, f"dockerfile in {where}"),
        "lock.txt": _read_lock(project, name),
        "requirements.txt": _read(project.root / extras, "tool.kernlane.requirements") if extras else "",
    }
    base = base_image or (stack.base and locked_base(context["lock.txt"], stack.base))
    return Recipe(name, base, architecture, context)


def _read_lock(project: Project, name: str) -> str:
    stack, path = project.table.stack(name), lock_path(project, name)
    if stack.dockerfile and not stack.lock and not path.exists():
        return ""  # That Dockerfile brings its packages in its own way.
    setting = f"lock in [tool.kernlane.stacks.{name}]"
    lock = _read(path, setting)
    if departures := stack.departures(locked_versions(lock)):
        raise UsageError(f"{path} has {departures[0]}; refresh it, or set {setting} to one that agrees")
    return lock


def _read(path: Path, setting: str) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UsageError(f"{path} cannot be read: {why}; set {setting} to a file that can") from None
