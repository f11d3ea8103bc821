"""Choose where a run's tests go, and make that place ready."""

import os
import shutil
import threading

from kernlane.config.request import Kind, Request
from kernlane.engines.base import Engine
from kernlane.engines.containers.apptainer import Apptainer
from kernlane.engines.containers.docker_podman import Docker, Podman
from kernlane.engines.containers.engine import ContainerEngine
from kernlane.engines.containers.image_inputs import read_recipe
from kernlane.engines.containers.images import Supply
from kernlane.engines.containers.runtime import Runtime
from kernlane.engines.host import HostEngine
from kernlane.util.errors import CannotRunError
from kernlane.util.subprocesses import require
from kernlane.util.text import last_line, say

RUNTIMES: dict[str, Runtime] = {"docker": Docker(), "podman": Podman(), "apptainer": Apptainer()}
ENGINES = ("auto", "container", *RUNTIMES, "host")


def under_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


def first_working_runtime() -> Runtime | None:
    """None if none is installed. If those that are installed do not work, their errors stop the run."""
    errors: list[str] = []
    # Apptainer's containers stay within a Slurm job's limits, and a daemon's never do.
    for name in reversed(RUNTIMES) if under_slurm() else RUNTIMES:
        if not shutil.which(name):
            continue
        if (answer := RUNTIMES[name].storage()).ok:
            for error in errors:
                say(f"warning: {error}; using {name}")
            return RUNTIMES[name]
        errors.append(f"{name} does not work here: {last_line(answer.text)}")
    if errors:
        raise CannotRunError(f"{'; '.join(errors)}; mend that, or pass --engine host to do without the image")
    return None


def require_runtime(engine: str) -> Runtime:
    """The runtime of this name, or for "auto" and "container", any."""
    if engine in RUNTIMES:
        fix = "install or start it, or choose another --engine"
        require(RUNTIMES[engine].storage(), f"{engine} does not work here", fix)
        return RUNTIMES[engine]
    if runtime := first_working_runtime():
        return runtime
    raise CannotRunError("no container engine is installed here; install Docker, Podman or Apptainer")


def choose_runtime(request: Request) -> Runtime | None:
    """None stands for the host. Unasked, only a run on a card goes into a container."""
    engine = request.options.engine
    if engine == "host":
        return None
    if engine != "auto" or request.needs_image:
        return require_runtime(engine)
    return first_working_runtime() if request.kind is Kind.GPU else None


def open_engine(request: Request, runtime: Runtime | None, cancelled: threading.Event) -> Engine:
    if runtime is None:
        return HostEngine()
    recipe = read_recipe(request.project, request.target.stack, request.options.base_image)
    image = Supply(runtime, request.project.settings.registry, cancelled).provide(recipe)
    return ContainerEngine(runtime, image, request.target.device_flags)
