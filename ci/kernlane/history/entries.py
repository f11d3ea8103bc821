"""What the history keeps of one column, or one card's benchmark, from one run."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from kernlane.model.matrix import Column, StoredCell
from kernlane.model.results import SUITE, Result, State, holders
from kernlane.model.signature import signature
from kernlane.model.timings import Benchmark, Timing
from kernlane.model.trends import PastRun
from kernlane.util.typed_data import plain


@dataclass(frozen=True)
class Entry(ABC):
    name: str
    started: str
    runs: tuple[str, ...]  # The ids of its shards or files, by which a second merge of them is known.

    @property
    def time(self) -> str:
        return self.started[:16].replace("T", " ")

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
    causes: dict[str, str] = field(default_factory=dict)  # A digest, for each test that is known to have one.
    commit: str = ""

    def __str__(self) -> str:
        return str(self.run)

    @cached_property
    def run(self) -> PastRun:
        # The first release kept a commit only in short, at the start of the revision.
        short = re.match(r"[0-9a-f]{8}", self.revision)
        return PastRun(self.time, self.revision, self.commit or (short[0] if short else ""))

    def state_of(self, test: str) -> State | None:
        """A file or a process has a result only when it fails. If tests ran in it, then it passed."""
        if test in self.states:
            return self.states[test]
        is_whole_run = test.startswith("(") and self._ran_in
        return State.PASSED if is_whole_run or test.removesuffix(f"::{SUITE}") in self._ran_in else None

    @cached_property
    def _ran_in(self) -> set[str]:
        ran = (test for test, state in self.states.items() if "::" in test and state is not State.MISSING)
        parents = {test.partition("[")[0].rpartition("::")[0] for test in ran}
        return parents | holders(parents)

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
    files: int = 1  # How many the card had in that merge.

    @property
    def reported(self) -> int:
        return len(self.timings)


def column_entry(column: Column, now: str) -> ColumnEntry:
    manifests, results = column.manifests, column.results.values()
    selections = [plain(manifest.selection) | {"seed": None} for manifest in manifests[:1]]
    setups = [
        (
            m.source.commit,
            m.source.digest,
            plain(m.selection),
            m.timeout,
            m.versions,
            m.machine.driver,
            *later,
        )
        for m in manifests[:1]
        for later in [filter(None, (m.env, m.packages))]  # Absent where empty, as in the first release.
    ]
    return ColumnEntry(
        name=column.name,
        started=max((manifest.started for manifest in manifests), default=now),
        runs=(*(manifest.run for manifest in manifests), *column.imports),
        revision=", ".join(dict.fromkeys(str(manifest.source) for manifest in manifests)),
        selection=digest(selections),
        setup=digest(setups) if setups else "",
        is_whole=not (column.problems or column.unaffected),
        states={r.id: r.state for r in results},
        seconds={r.id: r.seconds for r in results if r.seconds},
        peak_gpu_bytes={r.id: r.peak_gpu_bytes for r in results if r.peak_gpu_bytes},
        tolerance_used={r.id: r.tolerance_used for r in results if r.tolerance_used is not None},
        causes={r.id: signature(r).lasting for r in results if _shows_its_cause(r)},
        commit=(manifests[0].source.commit or "") if manifests else "",
    )


def _shows_its_cause(result: Result) -> bool:
    """pytest's xfail keeps only its reason, and a known failure the whole of its error."""
    return result.state.is_bad or (
        result.state is State.XFAILED and result.message.startswith("known failure")
    )


def benchmark_entry(benchmark: Benchmark, now: str, files: int) -> BenchmarkEntry:
    timings = {row.name: row.ours for row in benchmark.rows if row.ours}
    started = benchmark.started_in_utc() or now
    return BenchmarkEntry(benchmark.gpu, started, (digest(plain(benchmark)),), timings, files)


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
