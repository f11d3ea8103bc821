"""What the history keeps of one column, or one card's benchmark, from one run."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from kernlane.model.matrix import Column, StoredCell
from kernlane.model.results import State
from kernlane.model.timings import Benchmark, Timing
from kernlane.util.typed_data import plain


@dataclass(frozen=True)
class Entry(ABC):
    name: str
    started: str
    runs: tuple[str, ...]  # The ids of its shards or files, by which a second merge of them is known.

    @property
    @abstractmethod
    def reported(self) -> int:
        """How many results it has."""


@dataclass(frozen=True)
class ColumnEntry(Entry):
    revision: str
    # Digests. Runs with one selection should have the same tests, and with one setup, the same results.
    selection: str
    setup: str
    is_whole: bool
    states: dict[str, State]
    seconds: dict[str, float]
    peak_gpu_bytes: dict[str, int]
    tolerance_used: dict[str, float]

    def __str__(self) -> str:
        time = self.started[:16].replace("T", " ")
        return f"{time} at {self.revision}" if self.revision else time

    @property
    def reported(self) -> int:
        return sum(state is not State.MISSING for state in self.states.values())

    def costs(self) -> Iterator[tuple[str, StoredCell]]:
        for test, state in self.states.items():
            if state.has_cost:
                yield test, StoredCell(state, self.seconds.get(test, 0.0), self.peak_gpu_bytes.get(test))


@dataclass(frozen=True)
class BenchmarkEntry(Entry):
    timings: dict[str, Timing]

    @property
    def reported(self) -> int:
        return len(self.timings)


def column_entry(column: Column, now: str) -> ColumnEntry:
    manifests, results = column.manifests, column.results.values()
    selections = [plain(manifest.selection) | {"seed": None} for manifest in manifests[:1]]
    setups = [
        (m.source.commit, m.source.digest, plain(m.selection), m.timeout, m.versions, m.machine.driver)
        for m in manifests[:1]
    ]
    return ColumnEntry(
        name=column.name,
        started=max((manifest.started for manifest in manifests), default=now),
        runs=(*(manifest.run for manifest in manifests), *column.imports),
        revision=", ".join(dict.fromkeys(str(manifest.source) for manifest in manifests)),
        selection=digest(selections),
        setup=digest(setups) if setups else "",
        is_whole=not column.problems,
        states={r.id: r.state for r in results},
        seconds={r.id: r.seconds for r in results if r.seconds},
        peak_gpu_bytes={r.id: r.peak_gpu_bytes for r in results if r.peak_gpu_bytes},
        tolerance_used={r.id: r.tolerance_used for r in results if r.tolerance_used is not None},
    )


def benchmark_entry(benchmark: Benchmark, now: str) -> BenchmarkEntry:
    timings = {row.name: row.ours for row in benchmark.rows if row.ours}
    started = benchmark.started_in_utc() or now
    return BenchmarkEntry(benchmark.gpu, started, (digest(plain(benchmark)),), timings)


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
