"""Docker and Podman, which share most of a command line."""

import abc
import functools
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernlane.engines.containers.image_inputs import Recipe
from kernlane.engines.containers.runtime import HOME, PROXY_VARIABLES, Container, Invocation, Perform
from kernlane.util.subprocesses import Answer, ask

_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")


def local(image: str) -> str:
    """With this host in its name, an engine never looks for the image on Docker Hub."""
    return f"localhost/{image}"


class OciRuntime(abc.ABC):
    name: str
    storage_field: str

    @abc.abstractmethod
    def lacks_for_gpus(self) -> str | None: ...

    @abc.abstractmethod
    def gpu_flags(self, gpus: Sequence[str]) -> list[str]: ...

    @abc.abstractmethod
    def own_flags(self) -> list[str]:
        """Among them, those that make files written inside belong to the caller."""

    def storage(self) -> Answer:
        answer = ask(self.name, "info", "--format", self.storage_field)
        # Some Docker clients print an empty answer and exit 0 when there is no daemon.
        return answer if answer.text else Answer(False, "its daemon does not answer")

    def image_id(self, image: str) -> str | None:
        answer = ask(self.name, "image", "inspect", "--format", "{{.Id}}", local(image))
        return answer.text.removeprefix("sha256:") if answer.ok else None

    def build(self, recipe: Recipe, secrets: Mapping[str, bytes], perform: Perform) -> Answer:
        with tempfile.TemporaryDirectory() as context, tempfile.TemporaryDirectory() as vault:
            # The host's network, because a mirror or a proxy is often reachable from there alone.
            words = [self.name, "build", "--network=host", "--force-rm", f"--tag={local(recipe.name)}"]
            words += [f"--build-arg=BASE_IMAGE={recipe.base}"] if recipe.base else []
            for file, text in recipe.context.items():
                Path(context, file).write_text(text, encoding="utf-8")
            for secret, content in secrets.items():
                Path(vault, secret).write_bytes(content)
                words.append(f"--secret=id={secret},src={vault}/{secret}")
            return perform([*words, context])

    def pull(self, image: str, registry: str, perform: Perform) -> Answer:
        pulled = perform([self.name, "pull", f"{registry}/{image}"])
        return ask(self.name, "tag", f"{registry}/{image}", local(image)) if pulled.ok else pulled

    def push(self, image: str, registry: str, perform: Perform) -> Answer:
        tagged = ask(self.name, "tag", local(image), f"{registry}/{image}")
        return perform([self.name, "push", f"{registry}/{image}"]) if tagged.ok else tagged

    def invocation(self, container: Container) -> Invocation:
        words = [self.name, "run", "--rm", "--init", "--interactive", f"--name={container.name}"]
        words += ["--pull=never", "--shm-size=8g", *self.own_flags()]
        words += [] if container.network else ["--network=none"]
        # SELinux would refuse the mounts and the cards, unless we relabelled the user's files.
        words += ["--security-opt=label=disable", f"--workdir={container.folder}"]
        words += ["--tty"] if container.terminal else []
        words += [f"--volume={container.home}:{HOME}:rw"]
        words += [f"--volume={mount}" for mount in container.mounts]
        words += [f"--env={name}" for name in container.passed]  # The client looks the value up.
        words += [f"--env={name}={value}" for name, value in {"HOME": HOME, **container.env}.items()]
        words += container.device_flags or (self.gpu_flags(container.gpus) if container.gpus else [])
        program, *arguments = container.words
        return Invocation([*words, f"--entrypoint={program}", local(container.image), *arguments], {})

    def remove(self, container: Container) -> None:
        ask(self.name, "kill", container.name)
        ask(self.name, "rm", "--force", container.name)


class Docker(OciRuntime):
    name = "docker"
    storage_field = "{{.DockerRootDir}}"

    def lacks_for_gpus(self) -> str | None:
        if shutil.which("nvidia-container-runtime-hook") or _has_cdi_spec():
            return None
        return "the NVIDIA Container Toolkit was not found; install it, and restart Docker"

    def gpu_flags(self, gpus: Sequence[str]) -> list[str]:
        # Docker reads the value as CSV, so without the inner quotes a second card would be another option.
        return ["--gpus", f'"device={",".join(gpus)}"']

    def own_flags(self) -> list[str]:
        # The client takes from its config.json each proxy variable that is not given.
        flags = [f"--env={name}=" for name in PROXY_VARIABLES]
        # The base's own rule refuses older drivers that the stack supports. Preflight checks the driver.
        return [*flags, "--env=NVIDIA_DISABLE_REQUIRE=1", "--user=0:0" if self._is_rootless else _as_caller()]

    @functools.cached_property
    def _is_rootless(self) -> bool:
        """There, the container's root is the caller."""
        return "name=rootless" in ask("docker", "info", "--format", "{{.SecurityOptions}}").text


class Podman(OciRuntime):
    name = "podman"
    storage_field = "{{.Store.GraphRoot}}"

    def lacks_for_gpus(self) -> str | None:
        if _has_cdi_spec():
            return None
        return "no CDI file names nvidia.com/gpu; run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"

    def gpu_flags(self, gpus: Sequence[str]) -> list[str]:
        return [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]

    def own_flags(self) -> list[str]:
        # Podman would pass on the proxy variables, which can hold a password.
        return ["--http-proxy=false", _as_caller(), *(["--userns=keep-id"] if os.getuid() else [])]


def _as_caller() -> str:
    return f"--user={os.getuid()}:{os.getgid()}"


def _has_cdi_spec() -> bool:
    files = [file for folder in _CDI_FOLDERS for file in Path(folder).glob("*") if file.is_file()]
    return any(b"nvidia.com/gpu" in file.read_bytes() for file in files if os.access(file, os.R_OK))
