"""Apptainer. It cannot build a Dockerfile, so its images are converted from a registry's or a builder's."""

import os
import re
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kernlane.engines.containers.docker_podman import Docker, OciRuntime, Podman, local
from kernlane.engines.containers.image_inputs import Recipe
from kernlane.engines.containers.runtime import (
    HOME,
    PROXY_VARIABLES,
    Container,
    Invocation,
    Perform,
    cache_folder,
)
from kernlane.util.errors import CannotRunError
from kernlane.util.scratch import scratch_folder
from kernlane.util.subprocesses import Answer, ask

_NO_BUILDER = (
    "Apptainer cannot build or push a Dockerfile's image; set registry in [tool.kernlane], "
    "and run `kernlane build --push` on a machine with Docker or Podman"
)


class Apptainer:
    name = "apptainer"

    def storage(self) -> Answer:
        answer = ask("apptainer", "version")
        return Answer(True, str(cache_folder())) if answer.ok else answer

    def lacks_for_gpus(self) -> str | None:
        return None  # `--nv` needs only the driver.

    def lacks_for_builds(self) -> str | None:
        builder = _working_builder()
        return builder.lacks_for_builds() if builder else _NO_BUILDER

    def image_id(self, image: str) -> str | None:
        header = ask("apptainer", "sif", "header", str(_file(image)))
        found = re.search(r"^ID:\s+(\S+)", header.text, re.MULTILINE)
        return found[1] if header.ok and found else None

    def build(self, recipe: Recipe, secrets: Mapping[str, bytes], perform: Perform) -> Answer:
        builder = _builder()
        if not builder.image_id(recipe.name) and not (built := builder.build(recipe, secrets, perform)).ok:
            return built
        with _scratch() as folder:
            archive = f"{folder}/image.tar"
            saved = perform([builder.name, "save", f"--output={archive}", local(recipe.name)])
            return _convert(f"docker-archive:{archive}", recipe.name, perform) if saved.ok else saved

    def pull(self, image: str, registry: str, perform: Perform) -> Answer:
        return _convert(f"docker://{registry}/{image}", image, perform)

    def push(self, image: str, registry: str, perform: Perform) -> Answer:
        return _builder().push(image, registry, perform)

    def invocation(self, container: Container) -> Invocation:
        words = [
            "apptainer",
            "--silent",
            "exec",
            "--containall",
            "--no-eval",
            f"--home={container.home}:{HOME}",
        ]
        words += [] if container.network else ["--net", "--network=none"]
        # Without a work folder, /tmp has only 64 MB.
        words += [f"--workdir={container.scratch}", "--no-mount=bind-paths", f"--pwd={container.folder}"]
        # Leaving out the site's bind paths leaves out /etc/hosts too.
        words += [f"--bind={_hosts_file(container)}:/etc/hosts:ro"]
        words += [f"--bind={mount}" for mount in container.mounts]
        words += container.device_flags or (["--nv"] if container.gpus else [])
        inside = {name: os.environ[name] for name in container.passed} | dict(container.env)
        env = {f"APPTAINERENV_{name}": value for name, value in inside.items()}
        env |= dict.fromkeys(PROXY_VARIABLES, "")  # Even --containall lets these through.
        return Invocation([*words, str(_file(container.image)), *container.words], env)

    def remove(self, container: Container) -> None:
        """There is no daemon: the container ends with the process group that started it."""


def _hosts_file(container: Container) -> Path:
    if container.network:
        return Path("/etc/hosts")
    hosts = container.scratch / "hosts"
    hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n", encoding="utf-8")
    return hosts


def _working_builder() -> OciRuntime | None:
    return next((runtime for runtime in (Docker(), Podman()) if runtime.storage().ok), None)


def _builder() -> OciRuntime:
    if builder := _working_builder():
        return builder
    raise CannotRunError(_NO_BUILDER)


def _file(image: str) -> Path:
    return cache_folder() / f"{image.replace(':', '-')}.sif"


def _scratch() -> "tempfile.TemporaryDirectory[str]":
    """Beside the images, since /tmp is often too small for one."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=scratch_folder(cache_folder()))


def _convert(source: str, image: str, perform: Perform) -> Answer:
    with _scratch() as folder:
        partial = Path(folder, "image.sif")
        converted = perform(
            ["apptainer", "build", "--disable-cache", f"--tmpdir={folder}", str(partial), source]
        )
        if converted.ok:
            partial.replace(_file(image))
        return converted
