"""Variants: named changes to a run's settings, each of which gets a column of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kernlane.config.columns import SANITIZERS, column_name
from kernlane.config.targets import TargetTable
from kernlane.config.world import check_variable
from kernlane.util.errors import UsageError, suggest

DEFAULT = "default"  # In a list of variants, this stands for the run that has none.


@dataclass(frozen=True)
class Variant:
    stack: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    requirements: str | None = None
    pytest_args: tuple[str, ...] = ()
    sanitize: str | None = None
    stage: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            check_variable(name, value)
        if self.sanitize is not None and self.sanitize not in SANITIZERS:
            raise ValueError(f"sanitize {self.sanitize!r} is unknown; {suggest(self.sanitize, SANITIZERS)}")


def checked_variants(variants: Mapping[str, Variant], table: TargetTable, where: str) -> dict[str, Variant]:
    """With their names and stacks in lower case, as columns have them."""
    checked: dict[str, Variant] = {}
    for written, variant in variants.items():
        name, stack = written.lower(), variant.stack and variant.stack.lower()
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name):
            raise UsageError(f"{where}: name the variant {written!r} with letters, digits, '.', '_' and '-'")
        if name == DEFAULT or name in checked:
            raise UsageError(f"{where}: the name {written!r} is taken; give the variant another")
        if clash := {column_name(target, variant=name) for target in table.targets} & table.targets.keys():
            raise UsageError(
                f"{where}.{written} would share the column {min(clash)} with a target; rename it"
            )
        if stack is not None and stack not in table.stacks:
            raise UsageError(f"{where}.{written}.stack {stack!r} is unknown; {suggest(stack, table.stacks)}")
        checked[name] = replace(variant, stack=stack)
    return checked
