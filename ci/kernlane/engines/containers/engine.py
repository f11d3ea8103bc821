"""Run the test side in a container: read-only source, and the same paths as on the host."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from kernlane.engines.base import Command
from kernlane.engines.cards import card_variables
from kernlane.engines.containers.runtime import Container, Mount, Runtime, cache_folder
from kernlane.engines.containers.volumes import cache_mount, make_home, user_mount
from kernlane.model.manifest import Image
from kernlane.util.errors import UsageError
from kernlane.util.installation import PACKAGE, docker_folder
from kernlane.util.scratch import scratch_folder

# The test side must be this very kernlane, so it is mounted, laid out as in a checkout.
_KERNLANE = Path("/opt/kernlane")
_TRITON_CACHE = Path("/opt/triton-cache")
_PATIENCE_SECONDS = 10
# On an older driver, NVIDIA's toolkit loads the newer one in here. Desktop cards refuse that, with error 804.
_FORWARD_DRIVER = Path("/usr/local/cuda/compat")
_DESKTOP_CARD = re.compile("GeForce|RTX|TITAN")


@dataclass(frozen=True)
class ContainerEngine:
    runtime: Runtime
    image: Image
    device_flags: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.runtime.name

    def start(self, command: Command) -> "_Running":
        tether = ("python3", "-P", "-m", "kernlane.engines.tether", str(command.log))
        container = self._container(command, (*tether, *command.prefix, "python3", *command.arguments))
        invocation = self.runtime.invocation(container)
        with command.log.open("ab") as log:
            client = subprocess.Popen(
                invocation.words,
                env=os.environ | invocation.env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the host to act on.
            )
        return _Running(client, self.runtime, container)

    def shell(self, command: Command) -> int:
        container = self._container(command, ("bash",), terminal=sys.stdin.isatty())
        invocation = self.runtime.invocation(container)
        try:
            return subprocess.call(invocation.words, env=os.environ | invocation.env)
        finally:
            _clear_away(self.runtime, container)

    def _container(self, command: Command, words: tuple[str, ...], *, terminal: bool = False) -> Container:
        scratch = Path(tempfile.mkdtemp(dir=scratch_folder()))
        env = {
            **card_variables(command.gpus, alone=not self.device_flags),
            "TRITON_CACHE_DIR": str(_TRITON_CACHE),
            "USER": "kernlane",  # torch asks for it, and the caller's id has no name in the image.
        }
        env |= command.env
        env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), str(_KERNLANE / "ci")]))
        env["PYTEST_ADDOPTS"] = f"-o cache_dir=/tmp/pytest-cache {env.get('PYTEST_ADDOPTS', '')}".strip()
        container = Container(
            name=f"kernlane-{uuid.uuid4().hex[:12]}",
            image=self.image.name,
            words=words,
            folder=command.root,
            mounts=self._mounts(command, scratch),
            scratch=scratch,
            env=env,
            gpus=tuple(gpu.uuid for gpu in command.gpus),
            device_flags=self.device_flags,
            terminal=terminal,
            passed=tuple(name for name in command.world.passed if name not in env),
            network=command.world.network,
        )
        make_home(container.home, container.mounts)
        return container

    def _mounts(self, command: Command, scratch: Path) -> tuple[Mount, ...]:
        more = (*command.also_read, *command.also_write)
        root = [] if any(map(command.root.is_relative_to, more)) else [command.root]
        writable = dict.fromkeys((command.writable, *command.also_write))
        mounts = [
            *(Mount(folder, folder) for folder in (*root, *command.also_read) if folder not in writable),
            *(Mount(folder, folder, writable=True) for folder in writable),
            Mount(PACKAGE, _KERNLANE / "ci" / "kernlane"),
            Mount(docker_folder(), _KERNLANE / "docker"),
            Mount(self._cache("triton", command), _TRITON_CACHE, writable=True),
            *(user_mount(volume, command.root) for volume in command.world.volumes),
            *(cache_mount(place, self._cache("caches", command)) for place in command.world.caches),
        ]
        if any(_DESKTOP_CARD.search(gpu.name) for gpu in command.gpus):
            mounts.append(Mount(Path(tempfile.mkdtemp(dir=scratch)), _FORWARD_DRIVER))
        for mount in mounts:
            if re.search("[:,]", str(mount.source)):
                raise UsageError(f"cannot mount {mount.source}; use a folder with no ':' or ',' in its path")
        return tuple(mounts)

    def _cache(self, kind: str, command: Command) -> Path:
        card = re.sub(r"\W+", "-", command.gpus[0].name.lower()) if command.gpus else "no-gpu"
        folder = cache_folder() / kind / f"{self.image.id[:12]}-{card}"
        folder.mkdir(parents=True, exist_ok=True)  # Or Docker would, as root.
        return folder


@dataclass(frozen=True)
class _Running:
    client: "subprocess.Popen[bytes]"
    runtime: Runtime
    container: Container

    def poll(self) -> int | None:
        return self.client.poll()

    def stop(self) -> None:
        try:
            self.client.communicate(timeout=_PATIENCE_SECONDS)  # This cuts the tether.
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.client.pid, signal.SIGKILL)
            self.client.wait()
        _clear_away(self.runtime, self.container)


def _clear_away(runtime: Runtime, container: Container) -> None:
    runtime.remove(container)
    shutil.rmtree(container.scratch, ignore_errors=True)
