"""Whether a machine is fit for a run: `preflight` before a run, and `diagnose` for `kernlane doctor`."""

import re
from dataclasses import dataclass, replace

from kernlane.config.request import Kind, Request
from kernlane.config.targets import Target, TargetTable
from kernlane.engines.choose import choose_runtime
from kernlane.engines.containers.runtime import Runtime
from kernlane.model.hardware import Machine
from kernlane.preflight.checks import examine_builder, examine_conditions, examine_engine
from kernlane.preflight.hardware_checks import (
    Finding,
    Level,
    cards_of,
    check_machine,
    examine_hardware,
    is_card_of,
)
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


def local_target(table: TargetTable, *, on_host: bool) -> Target:
    """For a command that was given none. The host needs no image, so there any card will do."""
    machine = read_machine(with_gpus=True)
    found = [target for target in table.targets.values() if target.gpu and cards_of(target, machine)]
    if on_host and machine.gpus:
        return _target_of(machine, table)
    if len(found) != 1:
        cards = " and ".join(dict.fromkeys(gpu.name for gpu in machine.gpus)) or "no GPU"
        raise UsageError(f"this machine has {cards}; name one of `kernlane targets`, or add its card to them")
    return found[0]


def _target_of(machine: Machine, table: TargetTable) -> Target:
    """The first card's row if the machine meets it, or else one that asks for as little as any row does."""
    card, rows = machine.gpus[0], [target for target in table.targets.values() if target.gpu]
    row = next((row for row in rows if is_card_of(row, card)), None)
    if row and all(finding.level is not Level.PROBLEM for finding in examine_hardware(machine, row, table)):
        return row
    modest = min(rows, key=lambda row: table.stack(row.stack).min_driver)
    name, capability = row.name if row else "local", card.capability or modest.capability
    return Target(name, modest.stack, re.findall(r"\w.*\w", card.name)[0], capability, modest.shared_bytes)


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
