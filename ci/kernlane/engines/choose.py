"""Choose where a run's tests go, and make that place ready."""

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

RUNTIMES: dict[str, Runtime] = {"docker": Docker(), "podman": Podman(), "apptainer": Apptainer()}
ENGINES = ("auto", *RUNTIMES, "host")


def first_working_runtime() -> Runtime | None:
    return next((r for name, r in RUNTIMES.items() if shutil.which(name) and r.storage().ok), None)


def require_runtime(engine: str) -> Runtime:
    """The runtime of this name, or for "auto", any."""
    if engine in RUNTIMES:
        fix = "install or start it, or choose another --engine"
        require(RUNTIMES[engine].storage(), f"{engine} does not work here", fix)
        return RUNTIMES[engine]
    if runtime := first_working_runtime():
        return runtime
    raise CannotRunError("no container engine works here; install or start Docker, Podman or Apptainer")


def choose_runtime(request: Request) -> Runtime | None:
    """None stands for the host. Unasked, only a run on a card goes into a container."""
    options = request.options
    if options.engine == "host":
        return None
    if options.engine != "auto" or options.base_image or options.stack:
        return require_runtime(options.engine)
    return first_working_runtime() if request.kind is Kind.GPU else None


def open_engine(request: Request, runtime: Runtime | None, cancelled: threading.Event) -> Engine:
    if runtime is None:
        return HostEngine()
    recipe = read_recipe(request.project, request.target.stack, request.options.base_image)
    image = Supply(runtime, request.project.settings.registry, cancelled).provide(recipe)
    return ContainerEngine(runtime, image, request.target.device_flags)
