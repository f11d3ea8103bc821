"""Where the test side runs. An engine starts a command, and can stop all that the command started."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from kernlane.config.world import World
from kernlane.model.hardware import Gpu
from kernlane.model.manifest import Image


@dataclass(frozen=True)
class Command:
    """`python ARGUMENTS`, in the project's root, seeing only `gpus`."""

    arguments: tuple[str, ...]
    root: Path
    log: Path  # All output is appended to it.
    writable: Path  # The one folder that it must be able to write in. It holds the log.
    env: Mapping[str, str]
    gpus: tuple[Gpu, ...]
    prefix: tuple[str, ...] = ()  # A program to run Python under.
    world: World = field(default_factory=World)  # Its `env` is already in the one above.
    # More folders of the host, which a container gets at the same paths. `root` may lie in one of them.
    also_read: tuple[Path, ...] = ()
    also_write: tuple[Path, ...] = ()


class Process(Protocol):
    def poll(self) -> int | None:
        """The exit code, which is 128 + N after signal N, or None while it runs.

        It is negative if the engine's own process was killed, which is no fault of the command.
        """

    def stop(self) -> None:
        """End it and all its descendants, and wait for that."""


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def image(self) -> Image | None: ...

    def start(self, command: Command) -> Process: ...

    def shell(self, command: Command) -> int:
        """Give the user a shell where the command would run, and return its exit code."""
