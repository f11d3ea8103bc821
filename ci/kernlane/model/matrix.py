"""Tests by hardware, the verdict, and `matrix.json`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from kernlane.config.request import Kind
from kernlane.model.affected import Affected
from kernlane.model.machine_code import CodeComparison
from kernlane.model.manifest import Manifest
from kernlane.model.plan import Measurement
from kernlane.model.results import Result, State, holders
from kernlane.model.timings import Benchmark
from kernlane.model.trends import Change, ColumnPast, Onset, RowPast
from kernlane.util.errors import CannotRunError
from kernlane.util.stamped_files import STAMP, read_record
from kernlane.util.typed_data import plain


class Verdict(StrEnum):
    GREEN = "green"
    RED = "red"
    INCOMPLETE = "incomplete"

    @property
    def exit_code(self) -> int:
        return {Verdict.GREEN: 0, Verdict.RED: 1, Verdict.INCOMPLETE: CannotRunError.exit_code}[self]


@dataclass(frozen=True)
class Load:
    """One shard's share of a column. Its seconds are summed over its tests, however many ran at once."""

    shard: int
    tests: int
    planned_seconds: float
    seconds: float


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind | None  # None if it was imported, or was expected and never arrived.
    results: dict[str, Result] = field(default_factory=dict)
    problems: tuple[str, ...] = ()  # Any one of them rules out green.
    manifests: tuple[Manifest, ...] = ()
    loads: tuple[Load, ...] = ()  # One for each manifest.
    imports: tuple[str, ...] = ()  # In place of manifests, the identities of other producers' files.
    parameters: dict[str, str] = field(default_factory=dict)  # Of each test, as in `Case`.
    affected: tuple[Affected, ...] = ()  # Of each of its runs that had --changed-since.
    past: ColumnPast | None = None  # If the history has an earlier run of it.

    @cached_property
    def unaffected(self) -> list[str]:
        """The tests that were left out. They have no result."""
        return sorted({test for each in self.affected for test in each.unaffected} - self.results.keys())

    def onset(self, test: str) -> Onset | None:
        return self.past.onsets.get(test) if self.past else None


@dataclass(frozen=True, eq=False)
class Matrix:
    columns: tuple[Column, ...]
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    benchmarks: tuple[Benchmark, ...] = ()
    changes: tuple[Change, ...] = ()
    benchmark_pasts: tuple[dict[str, RowPast], ...] = ()  # With a history, one for each benchmark.
    machine_code: tuple[CodeComparison, ...] = ()

    @cached_property
    def verdict(self) -> Verdict:
        states = {result.state for column in self.columns for result in column.results.values()}
        wrong_benchmark = any(row.error for benchmark in self.benchmarks for row in benchmark.rows)
        if any(state.is_bad for state in states) or wrong_benchmark or any(c.is_bad for c in self.changes):
            return Verdict.RED
        if State.MISSING in states or self.all_problems() or not self.columns:
            return Verdict.INCOMPLETE
        return Verdict.GREEN

    def all_problems(self) -> list[str]:
        return [*self.problems, *(f"{c.name}: {problem}" for c in self.columns for problem in c.problems)]

    def test_ids(self) -> list[str]:
        # Not through a set, which would lose the order that they almost have.
        return sorted({test: None for column in self.columns for test in column.results})

    def ran_nowhere(self) -> list[str]:
        """The tests that no column ran. A file that one column skips whole may have run in another."""
        idle = (State.SKIPPED, State.MISSING)
        left = {test for c in self.columns for test, result in c.results.items() if result.state in idle}
        ran = {
            t for c in self.columns for t, result in c.results.items() if left and result.state not in idle
        }
        ran.update(test for column in self.columns for test in column.unaffected)  # Left out on purpose.
        return sorted(left - ran - holders(ran))


def count_states(results: Iterable[Result]) -> dict[State, int]:
    counts = Counter(result.state for result in results)
    return {state: counts[state] for state in State if counts[state]}


def render_json(matrix: Matrix, causes: list[dict[str, Any]]) -> Iterator[str]:
    """A line for each test, which suits grep, and keeps a large matrix out of memory."""
    head = STAMP | {
        "verdict": matrix.verdict,
        "causes": causes,
        "problems": matrix.all_problems(),
        "notes": matrix.notes,
        "columns": {column.name: _column_json(column) for column in matrix.columns},
        "ran_nowhere": matrix.ran_nowhere(),
        "benchmarks": list(map(plain, matrix.benchmarks)),
        "machine_code": list(map(plain, matrix.machine_code)),
        "changes": list(map(plain, matrix.changes)),
    }
    yield json.dumps(head, indent=1).removesuffix("\n}") + ',\n "tests": {'
    encode = json.JSONEncoder(check_circular=False).encode
    for index, test in enumerate(matrix.test_ids()):
        row = {c.name: _cell_json(c.results[test]) for c in matrix.columns if test in c.results}
        yield f"{',' if index else ''}\n  {encode({test: row})[1:-1]}"
    yield "\n }\n}\n"


def _column_json(column: Column) -> dict[str, Any]:
    shards = [
        {
            "started": manifest.started,
            "target": manifest.target.name,
            "stack": manifest.target.stack,
            "engine": manifest.engine,
            "image": manifest.image and manifest.image.name,
            "unpinned": manifest.unpinned,
            "gpus": [gpu.name for gpu in manifest.machine.gpus],
            "driver": manifest.machine.driver,
            "versions": manifest.versions,
            "commit": manifest.source.commit,
            "source_digest": manifest.source.digest,
            "seed": manifest.selection.seed,
        }
        | plain(load)
        for manifest, load in zip(column.manifests, column.loads, strict=True)
    ]
    counts = {str(state): count for state, count in count_states(column.results.values()).items()}
    counts |= {"unaffected": len(column.unaffected)} if column.unaffected else {}
    left_out = {"unaffected": column.unaffected} if column.affected else {}
    return {"kind": column.kind, "counts": counts, "shards": shards} | left_out


def _cell_json(result: Result) -> dict[str, Any]:
    cell = {"state": "", "seconds": 0.0, "message": "", **plain(result)}
    del cell["id"]
    return cell


@dataclass(frozen=True)
class StoredCell:
    state: State
    seconds: float
    peak_gpu_bytes: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.seconds < float("inf"):
            raise ValueError(f"seconds must be a finite number, 0 or more, not {self.seconds}")


@dataclass(frozen=True)
class Measurements:
    """The part of `matrix.json` that `--durations` reads."""

    tests: dict[str, dict[str, StoredCell]]


@dataclass(frozen=True)
class _Conclusion:
    verdict: Verdict


def read_verdict(path: Path) -> Verdict:
    return read_record(path, _Conclusion).verdict


def read_measurements(path: Path, column: str) -> dict[str, Measurement]:
    """What each test that ran to its end cost on that column of a `matrix.json`."""
    cells = {
        test: row[column] for test, row in read_record(path, Measurements).tests.items() if column in row
    }
    return {
        test: Measurement(cell.seconds, cell.peak_gpu_bytes)
        for test, cell in cells.items()
        if cell.state.has_cost
    }
