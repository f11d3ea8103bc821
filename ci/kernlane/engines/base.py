"""Where the test side runs. An engine starts a command, and can stop all that the command started."""

import os
import shutil
import site
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from kernlane.errors import CannotRunError
from kernlane.git import unbound_environment
from kernlane.machine import Gpu
from kernlane.manifest import Image

PACKAGE = Path(__file__).resolve().parent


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


class Process(Protocol):
    def poll(self) -> int | None:
        """The exit code, which is 128 + N after signal N, or None while it runs."""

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


def inherited_python_path() -> tuple[Path, ...]:
    return tuple(
        Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    )


@dataclass(frozen=True)
class HostEngine:
    """Runs on this machine, with this Python and the packages it has."""

    python_path: tuple[Path, ...] = field(default_factory=inherited_python_path)
    name = "host"
    image = None

    def start(self, command: Command) -> Process:
        if command.prefix and shutil.which(command.prefix[0]) is None:
            raise CannotRunError(f"{command.prefix[0]} is not on PATH; install it, or add its folder to PATH")
        warden = [sys.executable, "-P", "-m", "kernlane.warden"]
        with command.log.open("ab") as log:
            process = subprocess.Popen(
                [*warden, *command.prefix, sys.executable, *command.arguments],
                cwd=command.root,
                env=self._env(command),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the host to act on.
            )
        return _Warden(process)

    def shell(self, command: Command) -> int:
        env = self._env(command)
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        return subprocess.call([os.environ.get("SHELL") or "sh"], cwd=command.root, env=env)

    def _env(self, command: Command) -> dict[str, str]:
        # The test side must be this very kernlane. An installed one is found anyway, and naming its folder
        # would put every package in it ahead of the standard library.
        own = [] if str(PACKAGE.parent) in site.getsitepackages() else [PACKAGE.parent]
        return {
            **unbound_environment(),
            **command.env,
            "PYTHONPATH": os.pathsep.join(map(str, [*self.python_path, *own])),
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in command.gpus),
        }


@dataclass(frozen=True)
class _Warden:
    process: "subprocess.Popen[bytes]"

    def poll(self) -> int | None:
        return self.process.poll()

    def stop(self) -> None:
        self.process.communicate()  # This closes its standard input.
