"""Which targets a scheduled run covers, and in how many shards. All pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernlane.config.settings import Pool, Project
from kernlane.config.targets import Target
from kernlane.util.errors import UsageError


@dataclass(frozen=True)
class Posting:
    """One target's part in a scheduled run."""

    target: Target
    pool: Pool
    shards: int


def postings(project: Project, names: Sequence[str] = ()) -> list[Posting]:
    """For the targets named, or else for all of the fleet's."""
    settings = project.settings
    pools = {name.lower(): pool for name, pool in settings.fleet.items()}
    targets = dict.fromkeys(map(project.table.find, names or pools))
    if not targets:
        raise UsageError("the fleet has no cards; add a table such as [tool.kernlane.fleet.h100]")
    chosen = ((target, pools.get(target.name, Pool())) for target in targets)
    return [Posting(target, pool, pool.shards or settings.shards or 1) for target, pool in chosen]
