"""The engine that uses no container."""

import os
import shutil
import site
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from kernlane.engines.base import Command, Process
from kernlane.engines.cards import card_variables
from kernlane.engines.reaper import kill_session
from kernlane.util.errors import CannotRunError
from kernlane.util.git import unbound_environment
from kernlane.util.installation import IMPORT_ROOT


def inherited_python_path() -> tuple[Path, ...]:
    return tuple(
        Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    )


@dataclass(frozen=True)
class HostEngine:
    """Runs on this machine, with this Python and the packages it has."""

    python_path: tuple[Path, ...] = field(default_factory=inherited_python_path)
    python: str = sys.executable
    name = "host"
    image = None

    def start(self, command: Command) -> Process:
        if command.prefix and shutil.which(command.prefix[0]) is None:
            raise CannotRunError(f"{command.prefix[0]} is not on PATH; install it, or add its folder to PATH")
        reaper = [sys.executable, "-P", "-m", "kernlane.engines.reaper"]
        ours, theirs = socket.socketpair()
        with theirs, command.log.open("ab") as log:
            process = subprocess.Popen(
                [*reaper, *command.prefix, self.python, *command.arguments],
                cwd=command.root,
                env=self._env(command),
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the host to act on.
            )
        return _ReapedProcess(process, ours)

    def shell(self, command: Command) -> int:
        env = self._env(command)
        env["PATH"] = os.pathsep.join([str(Path(self.python).parent), *os.get_exec_path(env)])
        return subprocess.call([os.environ.get("SHELL") or "sh"], cwd=command.root, env=env)

    def _env(self, command: Command) -> dict[str, str]:
        # The test side must be this very kernlane. An installed one is found anyway, and naming its folder
        # would put every package in it ahead of the standard library.
        own = [] if str(IMPORT_ROOT) in site.getsitepackages() else [IMPORT_ROOT]
        asked = filter(None, [command.env.get("PYTHONPATH")])
        return {
            **unbound_environment(),
            **command.env,
            "PYTHONPATH": os.pathsep.join(map(str, [*asked, *self.python_path, *own])),
            **card_variables(command.gpus),
        }


@dataclass(frozen=True)
class _ReapedProcess:
    process: "subprocess.Popen[bytes]"
    tether: socket.socket  # The other end is the standard input of the reaper's two processes.

    def poll(self) -> int | None:
        return self.process.poll()

    def stop(self) -> None:
        with self.tether:
            self.tether.shutdown(socket.SHUT_WR)
            self.tether.recv(1)  # Returns when both have exited.
        if self.process.wait() < 0:
            kill_session(self.process.pid)  # Both may have been killed.
