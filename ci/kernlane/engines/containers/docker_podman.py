"""Docker and Podman, which share most of a command line."""

import abc
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernlane.engines.containers.image_inputs import Recipe
from kernlane.engines.containers.runtime import HOME, PROXY_VARIABLES, Container, Invocation, Perform
from kernlane.util.scratch import scratch_folder
from kernlane.util.subprocesses import Answer, ask

_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_HOOK = "nvidia-container-runtime-hook"
_HOSTNAME = "kernlane"
_SECRET_LIMIT = 500 * 1024  # BuildKit's.


def local(image: str) -> str:
    """With this host in its name, an engine never looks for the image on Docker Hub."""
    return f"localhost/{image}"


class OciRuntime(abc.ABC):
    name: str
    storage_field: str
    build_command: tuple[str, ...]

    @abc.abstractmethod
    def lacks_for_gpus(self) -> str | None: ...

    @abc.abstractmethod
    def gpu_flags(self, gpus: Sequence[str]) -> list[str]: ...

    @abc.abstractmethod
    def own_flags(self, container: Container) -> list[str]:
        """Among them, those that make the container run as the caller."""

    def lacks_for_builds(self) -> str | None:
        return None

    def storage(self) -> Answer:
        answer = ask(self.name, "info", "--format", self.storage_field)
        if answer.text:
            return answer
        # Some Docker clients print an empty answer and exit 0 when there is no daemon. `version` says why.
        version = ask(self.name, "version")
        return Answer(False, (not version.ok and version.text) or "its daemon does not answer")

    def image_id(self, image: str) -> str | None:
        answer = ask(self.name, "image", "inspect", "--format", "{{.Id}}", local(image))
        return answer.text.removeprefix("sha256:") if answer.ok else None

    def build(self, recipe: Recipe, secrets: Mapping[str, bytes], perform: Perform) -> Answer:
        files, secrets = _within_secret_limit(recipe.context, secrets)
        with (
            tempfile.TemporaryDirectory(dir=scratch_folder()) as context,
            tempfile.TemporaryDirectory(dir=scratch_folder()) as vault,
        ):
            # The host's network, because a mirror or a proxy is often reachable from there alone.
            words = [*self.build_command, "--network=host", "--force-rm", f"--tag={local(recipe.name)}"]
            words += [f"--build-arg=BASE_IMAGE={recipe.base}"] if recipe.base else []
            for file, text in files.items():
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
        words += ["--pull=never", "--shm-size=8g", *self.own_flags(container)]
        words += [f"--network={'host' if container.network else 'none'}"]
        # torchrun dials the machine's own name, which no engine lists unless it gave out an address.
        words += [f"--hostname={_HOSTNAME}", f"--add-host={_HOSTNAME}:127.0.0.1"]
        # SELinux would refuse the mounts and the cards, unless we relabelled the user's files.
        words += ["--security-opt=label=disable", f"--workdir={container.folder}"]
        words += ["--tty"] if container.terminal else []
        words += [f"--volume={container.home}:{HOME}:rw"]
        words += [f"--volume={mount}" for mount in container.mounts]
        words += [f"--env={name}" for name in container.passed]  # The client looks the value up.
        words += [f"--env={name}={value}" for name, value in {"HOME": HOME, **container.env}.items()]
        if not container.device_flags:
            # NVIDIA's bases say "all", which a machine whose default runtime is NVIDIA's would obey.
            words += [f"--env=NVIDIA_VISIBLE_DEVICES={','.join(container.gpus) or 'void'}"]
        words += container.device_flags or (self.gpu_flags(container.gpus) if container.gpus else [])
        program, *arguments = container.words
        return Invocation([*words, f"--entrypoint={program}", local(container.image), *arguments], {})

    def remove(self, container: Container) -> None:
        ask(self.name, "kill", container.name)
        ask(self.name, "rm", "--force", container.name)


class Docker(OciRuntime):
    name = "docker"
    storage_field = "{{.DockerRootDir}}"
    build_command = ("env", "DOCKER_BUILDKIT=1", "docker", "build")  # Before Docker 23, it must be asked for.

    def lacks_for_gpus(self) -> str | None:
        if shutil.which(_HOOK) or self._uses_cdi:
            return None
        if _has_cdi_spec():
            return f"this Docker does not read CDI files; install NVIDIA's {_HOOK}, and restart Docker"
        return "the NVIDIA Container Toolkit was not found; install it, and restart Docker"

    def lacks_for_builds(self) -> str | None:
        if "--secret" in ask(*self.build_command, "--help").text:
            return None
        return "Docker has no buildx plugin; install docker-buildx-plugin, or on Ubuntu, docker-buildx"

    def gpu_flags(self, gpus: Sequence[str]) -> list[str]:
        if self._uses_cdi:
            return _cdi_flags(gpus)
        # Docker reads the value as CSV, so without the inner quotes a second card would be another option.
        return ["--gpus", f'"device={",".join(gpus)}"']

    def own_flags(self, container: Container) -> list[str]:
        # The client takes from its config.json each proxy variable that is not given.
        flags = [f"--env={name}=" for name in PROXY_VARIABLES if name not in container.passed]
        # The base's own rule refuses older drivers that the stack supports. Preflight checks the driver.
        flags += ["--env=NVIDIA_DISABLE_REQUIRE=1", *_own_cores()]
        return [*flags, "--user=0:0"] if self._is_rootless else [*flags, _as_caller(), *_own_groups()]

    @functools.cached_property
    def _is_rootless(self) -> bool:
        """There, the container's root is the caller."""
        return "name=rootless" in ask("docker", "info", "--format", "{{.SecurityOptions}}").text

    @functools.cached_property
    def _uses_cdi(self) -> bool:
        """Most daemons need the hook for `--gpus`, even those that can take a card from a CDI file."""
        if shutil.which(_HOOK) or not _has_cdi_spec():
            return False
        folders = ask("docker", "info", "--format", "{{.CDISpecDirs}}")
        return folders.ok and "/" in folders.text


class Podman(OciRuntime):
    name = "podman"
    storage_field = "{{.Store.GraphRoot}}"
    build_command = ("podman", "build")

    def lacks_for_gpus(self) -> str | None:
        if _has_cdi_spec():
            return None
        return "no CDI file names nvidia.com/gpu; run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"

    def gpu_flags(self, gpus: Sequence[str]) -> list[str]:
        return _cdi_flags(gpus)

    def own_flags(self, container: Container) -> list[str]:
        # Podman would pass on the proxy variables, which can hold a password. Its limit of 2,048 processes
        # counts threads, which a few workers on a large machine use up.
        flags = ["--http-proxy=false", "--pids-limit=-1", _as_caller()]
        if os.getuid() == 0:
            return [*flags, *_own_groups(), *_own_cores()]
        # Rootless, it inherits our cores, and can only keep our groups if no other is added.
        adds_groups = any(flag.startswith("--group-add") for flag in container.device_flags)
        return [*flags, "--userns=keep-id", *([] if adds_groups else ["--group-add=keep-groups"])]


def _as_caller() -> str:
    return f"--user={os.getuid()}:{os.getgid()}"


def _own_groups() -> list[str]:
    """A shared checkout or data set is often readable only through one of them."""
    return [f"--group-add={group}" for group in sorted(set(os.getgroups()) - {os.getgid()})]


def _own_cores() -> list[str]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return [f"--cpuset-cpus={','.join(map(str, cores))}"] if 0 < len(cores) < (os.cpu_count() or 0) else []


def _cdi_flags(gpus: Sequence[str]) -> list[str]:
    return [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]


def _within_secret_limit(
    context: Mapping[str, str], secrets: Mapping[str, bytes]
) -> tuple[Mapping[str, str], Mapping[str, bytes]]:
    """Certificates are public, so a bundle that is too large for a secret is mounted from the context."""
    if len(secrets["ca"]) <= _SECRET_LIMIT:
        return context, secrets

    def from_context(mount: re.Match[str]) -> str:
        target = re.search(r"\b(?:target|dst|destination)=([^,]+)", mount[0])
        return f"--mount=type=bind,source=ca.pem,target={target[1] if target else '/run/secrets/ca'}"

    certificates = re.findall(rb"-+BEGIN [A-Z ]*CERTIFICATE-+[^-]+-+END [A-Z ]+-+", secrets["ca"])
    dockerfile = re.sub(r"--mount=\S*\bid=ca(?=[,\s])\S*", from_context, context["Dockerfile"])
    files = {"Dockerfile": dockerfile, "ca.pem": b"\n".join([*certificates, b""]).decode(errors="replace")}
    return {**context, **files}, {**secrets, "ca": b""}


def _has_cdi_spec() -> bool:
    files = [file for folder in _CDI_FOLDERS for file in Path(folder).glob("*") if file.is_file()]
    return any(b"nvidia.com/gpu" in file.read_bytes() for file in files if os.access(file, os.R_OK))
