"""What kernlane asks of Docker, Podman and Apptainer alike."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kernlane.engines.containers.image_inputs import Recipe
from kernlane.util.subprocesses import Answer

HOME = Path("/home/kernlane")  # In every container.

# Runs a long command in the user's view.
Perform = Callable[[Sequence[str]], Answer]

# Engines hand these to a container unasked, and they can hold a password.
PROXY_VARIABLES = tuple(
    case(f"{kind}_proxy") for kind in ("http", "https", "ftp", "all", "no") for case in (str.lower, str.upper)
)


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    writable: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{'rw' if self.writable else 'ro'}"


@dataclass(frozen=True)
class Container:
    name: str
    image: str
    words: tuple[str, ...]
    folder: Path
    mounts: tuple[Mount, ...]
    scratch: Path  # A folder on the host, for as long as the container lives.
    env: Mapping[str, str]
    gpus: tuple[str, ...]
    device_flags: tuple[str, ...]
    terminal: bool = False
    passed: tuple[str, ...] = ()  # Variables of ours whose values must be on no command line.
    network: bool = False

    @property
    def home(self) -> Path:
        """The folder on the host that is its `HOME`."""
        return self.scratch / "home"


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    env: dict[str, str]  # For the engine's own program.


class Runtime(Protocol):
    """Images go by the name of their recipe. Each runtime adds its own prefix or suffix."""

    @property
    def name(self) -> str: ...

    def storage(self) -> Answer:
        """The folder that holds its images, or else why the runtime does not work."""

    def lacks_for_gpus(self) -> str | None:
        """What seems to be missing for NVIDIA's cards to reach a container, and the fix."""

    def lacks_for_builds(self) -> str | None:
        """What is missing for it to build an image, and the fix."""

    def image_id(self, image: str) -> str | None: ...

    def build(self, recipe: Recipe, secrets: Mapping[str, bytes], perform: Perform) -> Answer: ...

    def pull(self, image: str, registry: str, perform: Perform) -> Answer: ...

    def push(self, image: str, registry: str, perform: Perform) -> Answer: ...

    def invocation(self, container: Container) -> Invocation:
        """How to run the container in the foreground, with our standard input."""

    def remove(self, container: Container) -> None:
        """End a container that outlived the program which started it."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "kernlane"
