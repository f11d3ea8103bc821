"""Compare the machine with the target's row, before anything runs."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from kernlane.config.targets import Target, TargetTable
from kernlane.model.hardware import Gpu, Machine, dotted
from kernlane.util.errors import CannotRunError


class Level(StrEnum):
    OK = "ok"
    UNKNOWN = "unknown"
    WARNING = "warning"
    PROBLEM = "problem"  # Only this stops a run.


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    text: str  # For a warning or a problem, it ends with the fix.


def check_machine(machine: Machine, target: Target, table: TargetTable) -> Machine:
    """The machine with only the target's cards in it, if it is fit for the target."""
    for finding in examine_hardware(machine, target, table):
        if finding.level is Level.PROBLEM:
            raise CannotRunError(finding.text)
    return replace(machine, gpus=cards_of(target, machine))


def examine_hardware(machine: Machine, target: Target, table: TargetTable) -> Iterator[Finding]:
    if target.gpu:
        yield _card(machine, target, table)
    yield _architecture(machine, target)
    if target.gpu:
        yield _driver(machine, target.stack, table.stacks[target.stack].min_driver)


def cards_of(target: Target, machine: Machine) -> tuple[Gpu, ...]:
    if target.gpu is None and target.device_flags:
        return (Gpu(target.name, uuid="0"),)  # NVML cannot see another maker's card, so the probe names it.
    cards = tuple(gpu for gpu in machine.gpus if is_card_of(target, gpu))
    # A lane is either whole cards or one slice, so a run does not mix the two.
    return tuple(gpu for gpu in cards if not gpu.is_slice) or cards


def _card(machine: Machine, target: Target, table: TargetTable) -> Finding:
    if cards_of(target, machine):
        return Finding("card", Level.OK, _found(machine))
    needs = f"an NVIDIA {target.gpu} (compute capability {dotted(target.capability)})"
    return Finding(
        "card", Level.PROBLEM, f"needs {needs}, found {_found(machine)}; {_fix(machine, target, table)}"
    )


def _architecture(machine: Machine, target: Target) -> Finding:
    if target.architecture in (None, machine.architecture):
        return Finding("CPU", Level.OK, machine.architecture)
    needs = f"needs a host that is {target.architecture}, found {machine.architecture}"
    fix = f"set architecture under [tool.kernlane.targets.{target.name}] if this host is meant"
    return Finding("CPU", Level.PROBLEM, f"{needs}; {fix}")


def _driver(machine: Machine, stack: str, minimum: int) -> Finding:
    needs = f"needs driver {minimum} or later for the {stack} stack"
    if machine.driver is None:
        wanted = needs if minimum else f"any driver suits the {stack} stack"
        return Finding("driver", Level.UNKNOWN, f"{wanted}, and none gave its version")
    if int(machine.driver.partition(".")[0]) < minimum:
        return Finding("driver", Level.PROBLEM, f"{needs}, found {machine.driver}; upgrade the driver")
    return Finding("driver", Level.OK, machine.driver)


def is_card_of(target: Target, gpu: Gpu) -> bool:
    """Cards share compute capabilities, so the name must match too."""
    named = target.gpu and re.search(rf"\b{re.escape(target.gpu)}\b", gpu.name, re.IGNORECASE)
    return bool(named) and gpu.capability in (None, target.capability)


def _found(machine: Machine) -> str:
    cards = Counter(f"{gpu.name} ({dotted(gpu.capability)})" for gpu in machine.gpus)
    if cards:
        return ", ".join(f"{count} x {card}" for card, count in cards.items())
    if machine.driver is None:
        return "no NVIDIA driver"
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "no GPU" if devices is None else f"no GPU with CUDA_VISIBLE_DEVICES={devices!r}"


def _fix(machine: Machine, target: Target, table: TargetTable) -> str:
    fitting = (row.name for row in table.targets.values() for gpu in machine.gpus if is_card_of(row, gpu))
    return f"this machine can run {next(fitting, 'cpu')!r}, or `kernlane compile {target.name}`"
