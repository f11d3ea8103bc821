"""The name of a matrix column, such as `h100`, `h100-cu130-memcheck` or `compile-b200`."""

from collections.abc import Iterator, Sequence

from kernlane.config.targets import TargetTable


def column_name(
    target: str, stack: str | None = None, sanitize: str | None = None, *, compile_only: bool = False
) -> str:
    """Give a `stack` only if it is not the target's own, as `unusual_stack` decides."""
    return "-".join(filter(None, ["compile" if compile_only else None, target, stack, sanitize]))


def unusual_stack(table: TargetTable, target: str, stack: str) -> str | None:
    return None if stack == table.find(target).stack else stack


def possible_columns(table: TargetTable, sanitizers: Sequence[str]) -> Iterator[str]:
    for target in table.targets:
        for stack in (None, *table.stacks):
            yield column_name(target, stack, compile_only=True)
            yield from (column_name(target, stack, tool) for tool in (None, *sanitizers))
