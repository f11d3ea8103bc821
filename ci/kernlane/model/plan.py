"""Split the collected tests into shards. All pure."""

import hashlib
import heapq
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernlane.model.affected import Affected
from kernlane.model.results import Result


@dataclass(frozen=True, slots=True)
class Case:
    """A test or a script, with what it is expected to cost."""

    id: str
    seconds: float = 1.0
    gpus: int = 1
    gpu_bytes: int = 0
    parameters: str = ""  # A line of NAME=VALUE for each. One string is much the quickest to read back.
    digests: str = ""  # One for each parameter, by which `mix_ups.py` recognises its value.
    group: str = ""  # The cases of a group share a shard, and never run at the same time.


@dataclass(frozen=True)
class Plan:
    shards: tuple[tuple[Case, ...], ...]
    # Files whose fate was decided at collection: skipped, or broken on import. Shard 1 reports them.
    settled: tuple[Result, ...] = ()
    affected: Affected | None = None  # Under --changed-since.

    @property
    def unaffected(self) -> tuple[str, ...]:
        return self.affected.unaffected if self.affected else ()

    def ids(self, shard: int) -> list[str]:
        """What the shard, counted from 1, must report."""
        settled = self.settled if shard == 1 else ()
        return [result.id for result in settled] + [case.id for case in self.shards[shard - 1]]

    def digest(self) -> str:
        ids = [sorted(self.ids(shard)) for shard in range(1, len(self.shards) + 1)]
        return hashlib.sha256(json.dumps(ids).encode()).hexdigest()


@dataclass(frozen=True)
class Measurement:
    """What an earlier run found a test to cost."""

    seconds: float
    peak_gpu_bytes: int | None = None


def with_measurements(cases: Iterable[Case], measured: Mapping[str, Measurement]) -> list[Case]:
    return [
        replace(case, seconds=cost.seconds, gpu_bytes=cost.peak_gpu_bytes or case.gpu_bytes)
        if (cost := measured.get(case.id))
        else case
        for case in cases
    ]


def units(cases: Iterable[Case]) -> list[list[Case]]:
    """The cases of each group together, and every other case alone."""
    by_name: dict[str, list[Case]] = {}
    for case in cases:
        by_name.setdefault(case.group or case.id, []).append(case)
    return list(by_name.values())


def balance(cases: Sequence[Case], count: int) -> tuple[tuple[Case, ...], ...]:
    """Give each unit, longest first, to the lightest shard. A shard keeps the order of `cases`."""
    loads = [(0.0, 0, index) for index in range(count)]
    home: dict[str, int] = {}
    costs = [(sum(case.seconds for case in unit), unit) for unit in units(cases)]
    for cost, unit in sorted(costs, key=lambda pair: (-pair[0], pair[1][0].id)):
        seconds, size, index = loads[0]
        heapq.heapreplace(loads, (seconds + cost, size + len(unit), index))
        home |= {case.id: index for case in unit}
    shards: list[list[Case]] = [[] for _ in range(count)]
    for case in cases:
        shards[home[case.id]].append(case)
    return tuple(map(tuple, shards))
