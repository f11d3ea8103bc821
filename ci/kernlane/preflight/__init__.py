"""Whether a machine is fit for a run: `preflight` before a run, and `diagnose` for `kernlane doctor`."""

from dataclasses import dataclass, replace

from kernlane.config.request import Kind, Request
from kernlane.config.targets import Target, TargetTable
from kernlane.engines.choose import choose_runtime
from kernlane.engines.containers.runtime import Runtime
from kernlane.model.hardware import Machine
from kernlane.preflight.checks import examine_builder, examine_conditions, examine_engine
from kernlane.preflight.hardware_checks import Finding, Level, cards_of, check_machine, examine_hardware
from kernlane.preflight.nvml import read_machine
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.text import say


@dataclass(frozen=True)
class Site:
    """A machine that passed, with only the target's cards in it."""

    machine: Machine
    runtime: Runtime | None


def preflight(request: Request) -> Site:
    """Stop at a problem. What is only suspicious gets a warning."""
    machine = read_machine(with_gpus=request.kind is Kind.GPU)
    if request.kind is Kind.GPU:
        machine = check_machine(machine, request.target, request.project.table)
    runtime = choose_runtime(request)
    for finding in (examine_engine(request, runtime), *examine_conditions(request, machine, runtime)):
        if finding.level is Level.WARNING:
            say(f"warning: {finding.text}")
    return Site(machine, runtime)


def local_target(table: TargetTable) -> Target:
    """For a command that was given none."""
    machine = read_machine(with_gpus=True)
    found = [target for target in table.targets.values() if target.gpu and cards_of(target, machine)]
    if len(found) != 1:
        cards = " and ".join(dict.fromkeys(gpu.name for gpu in machine.gpus)) or "no GPU"
        raise UsageError(f"this machine has {cards}; name one of `kernlane targets`, or add its card to them")
    return found[0]


def diagnose(request: Request) -> list[Finding]:
    """Every finding, where a run stops at the first problem."""
    machine = read_machine(with_gpus=request.target.gpu is not None)
    findings = list(examine_hardware(machine, request.target, request.project.table))
    machine = replace(machine, gpus=cards_of(request.target, machine))
    try:
        runtime = choose_runtime(request)
    except CannotRunError as error:
        return [
            *findings,
            Finding("engine", Level.PROBLEM, str(error)),
            *examine_conditions(request, machine, None),
        ]
    findings += [examine_engine(request, runtime), *([examine_builder(request, runtime)] if runtime else [])]
    return [*findings, *examine_conditions(request, machine, runtime)]
