"""An engine on a machine, probed and ready for tests."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.config.columns import BOUNDS
from kernlane.config.request import Kind, Request
from kernlane.config.requirements import unmet_by
from kernlane.contract.messages import BenchJob, BenchStage, Job
from kernlane.contract.registration import Runner
from kernlane.engines.base import Engine
from kernlane.model.hardware import Machine, usable_together
from kernlane.preflight.card_proof import prove_cards
from kernlane.run.launcher import Launcher
from kernlane.util.errors import CannotRunError


@dataclass(frozen=True)
class Testbed:
    launcher: Launcher
    machine: Machine
    versions: dict[str, str]
    unpinned: tuple[str, ...]
    packages: dict[str, str]


def set_up(
    request: Request, engine: Engine, machine: Machine, folder: Path, cancelled: threading.Event
) -> Testbed:
    """The host's versions may depart from the stack's. An image's may not."""
    stack = request.project.table.stack(request.target.stack)
    machine, environment = prove_cards(
        machine,
        stack,
        lambda gpus: _launcher(request, engine, replace(machine, gpus=gpus), cancelled).probe(folder),
    )
    unpinned = stack.departures(environment.versions)
    unpinned += unmet_by(environment.packages, request.project)
    if unpinned and engine.image:
        raise CannotRunError(
            f"the image {engine.image.name} has {' and '.join(unpinned)}; "
            f"make its Dockerfile and requirements agree with the {request.target.stack} stack"
        )
    return Testbed(
        _launcher(request, engine, machine, cancelled),
        machine,
        environment.versions,
        unpinned,
        environment.packages,
    )


def _launcher(request: Request, engine: Engine, machine: Machine, cancelled: threading.Event) -> Launcher:
    settings, selection, sanitize = request.project.settings, request.selection, request.options.sanitize
    aliases = request.project.table.aliases()
    bench = BenchJob(BenchStage.CHECK, not request.options.no_peers) if request.options.bench else None
    job = Job(
        runner=Runner(
            request.target.name,
            len(usable_together(machine.gpus)),
            selection.stage,
            aliases,
            request.target.backend,
        ),
        gpus=machine.gpus,
        seed=selection.seed,
        timeout=request.timeout,
        startup_timeout=settings.startup_timeout,
        # A filled buffer is an initialised one, which would blind initcheck. A benchmark would time it.
        nan_fill=settings.nan_fill
        and sanitize != "initcheck"
        and not bench
        and request.kind is not Kind.COMPILE,
        scripts=selection.scripts,
        scripts_only=bool(request.options.scripts) and not selection.paths,
        sanitize=None if sanitize == BOUNDS else sanitize,
        check_bounds=sanitize == BOUNDS,
        isolate="none" if request.kind is Kind.COMPILE else settings.isolate,
        compile_for=request.target if request.kind is Kind.COMPILE else None,
        bench=bench,
    )
    return Launcher(engine, request.project.root, request.kind, selection, job, cancelled, request.world)
