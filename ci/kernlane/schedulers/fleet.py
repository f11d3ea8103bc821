"""Which columns a scheduled run covers, and in how many shards. All pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernlane.config.columns import can_sanitize, column_name
from kernlane.config.settings import Pool, Project
from kernlane.config.targets import Target
from kernlane.engines.choose import ENGINES
from kernlane.util.errors import UsageError, suggest


@dataclass(frozen=True)
class Posting:
    """One column's part in a scheduled run."""

    target: Target
    variant: str | None
    pool: Pool
    shards: int
    engine: str | None

    @property
    def column(self) -> str:
        return column_name(self.target.name, variant=self.variant)


def postings(project: Project, names: Sequence[str] = (), variants: Sequence[str] = ()) -> list[Posting]:
    """For the targets or columns named, or else for all of the fleet's.

    A target runs in the `variants` given. Without any, it runs as it is and in its pool's variants.
    """
    settings, pools = project.settings, pools_of(project)
    asked = [project.with_variant(name).variant_name for name in variants]
    columns = dict.fromkeys(column for name in names or pools for column in _columns(project, name, asked))
    if not columns:
        raise UsageError("the fleet has no cards; add a table such as [tool.kernlane.fleet.h100]")
    chosen = []
    for target, variant in columns:
        if not can_sanitize(target, project.with_variant(variant).variant.sanitize):
            raise UsageError(f"the variant {variant} has a sanitizer, which {target.name} cannot run")
        pool = pools.get(target.name, Pool())
        if pool.engine not in (None, *ENGINES):
            fix = suggest(str(pool.engine), ENGINES)
            raise UsageError(f"tool.kernlane.fleet.{target.name}.engine {pool.engine!r} is unknown; {fix}")
        # Nobody watches a scheduled job, so it must not fall back to whatever torch its machine has.
        engine = pool.engine or ("container" if target.has_card else None)
        chosen.append(Posting(target, variant, pool, pool.shards or settings.shards or 1, engine))
    return chosen


def pools_of(project: Project) -> dict[str, Pool]:
    return {name.lower(): pool for name, pool in project.settings.fleet.items()}


def named_columns(project: Project) -> dict[str, tuple[Target, str | None]]:
    """The target and the variant behind each name such as `h100` or `h100-old-torch`."""
    return {
        column_name(name, variant=variant): (target, variant)
        for name, target in project.table.targets.items()
        for variant in (None, *project.settings.variants)
    }


def find_column(project: Project, name: str) -> tuple[Target, str | None]:
    columns = named_columns(project)
    if name.lower() not in columns:
        raise UsageError(f"unknown target {name!r}; {suggest(name, columns)}")
    return columns[name.lower()]


def _columns(project: Project, name: str, asked: Sequence[str | None]) -> Iterator[tuple[Target, str | None]]:
    target, variant = find_column(project, name)
    if variant:
        variants: list[str | None] = [variant]
    elif asked:
        variants = [v for v in asked if _suits(project, v, target)] or [None]
    else:
        listed = pools_of(project).get(target.name, Pool()).variants
        variants = [None, *(project.with_variant(each).variant_name for each in listed)]
    return ((target, each) for each in variants)


def _suits(project: Project, name: str | None, target: Target) -> bool:
    variant = project.with_variant(name).variant
    needs_card = variant.stack and project.table.stack(variant.stack).min_driver
    return can_sanitize(target, variant.sanitize) and (target.has_card or not needs_card)
