"""The name of a matrix column, such as `h100`, `h100-old-torch`, `h100-cu130-memcheck` or `compile-b200`."""

import itertools
from collections.abc import Iterable, Iterator

from kernlane.config.targets import Target, TargetTable

BOUNDS = "bounds"  # Ours, in Triton's interpreter. The others are compute-sanitizer's tools, on a card.
SANITIZERS = ("memcheck", "racecheck", "initcheck", BOUNDS)


def can_sanitize(target: Target, tool: str | None) -> bool:
    return not tool or (not target.has_card if tool == BOUNDS else bool(target.gpu))


def column_name(
    target: str,
    stack: str | None = None,
    sanitize: str | None = None,
    *,
    variant: str | None = None,
    compile_only: bool = False,
) -> str:
    """Give a `stack` or a sanitizer only if neither the target nor the variant implies it."""
    return "-".join(filter(None, ["compile" if compile_only else None, target, variant, stack, sanitize]))


def bench_column(column: str) -> str:
    return f"bench-{column}"


def mutate_job(target: str) -> str:
    return f"mutate-{target}"


def possible_columns(table: TargetTable, variants: Iterable[str]) -> Iterator[str]:
    for target, variant, stack in itertools.product(table.targets, (None, *variants), (None, *table.stacks)):
        yield column_name(target, stack, variant=variant, compile_only=True)
        yield bench_column(column_name(target, stack, variant=variant))
        yield from (column_name(target, stack, tool, variant=variant) for tool in (None, *SANITIZERS))
