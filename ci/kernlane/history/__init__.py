"""Earlier runs, and what has changed since them."""

import datetime
import itertools
from dataclasses import replace
from pathlib import Path

from kernlane.history.entries import BenchmarkEntry, ColumnEntry, benchmark_entry, column_entry
from kernlane.history.store import Store
from kernlane.history.trends import benchmark_changes, column_changes
from kernlane.model.matrix import Matrix, Measurements, StoredCell
from kernlane.model.trends import Change, Trend
from kernlane.util.stamped_files import write_record


def with_history(
    matrix: Matrix, folder: Path, *, fail_slower: bool, keep: int | None = None, is_chosen: bool = False
) -> Matrix:
    """Compare the matrix with the runs before it, and add it to them."""
    store, now = Store(folder), datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    columns = [column_entry(column, now) for column in matrix.columns if column.results]
    benchmarks = [benchmark_entry(benchmark, now) for benchmark in matrix.benchmarks]
    changes: list[Change] = []
    notes = list(matrix.notes)
    for column in columns:
        earlier = store.before(column, ColumnEntry)
        if last := next(earlier, None):
            changes += column_changes(column, itertools.chain([last], earlier))
        else:
            notes.append(f"the history has no earlier run of {column.name}")
    for benchmark in benchmarks:
        slower = benchmark_changes(benchmark, store.before(benchmark, BenchmarkEntry))
        changes += [replace(change, is_bad=fail_slower) for change in slower]
    problems = list(matrix.problems)
    try:
        for entry in (*columns, *benchmarks):
            store.add(entry)
            if keep:
                store.prune(entry, keep)
    except OSError as error:
        problems.append(f"this run is not in the history: {error}")
    changes.sort(key=lambda change: list(Trend).index(change.trend))
    notes += store.complaints
    return replace(matrix, problems=tuple(problems), notes=tuple(notes), changes=tuple(changes))


def write_durations(history: Path | None, file: Path) -> None:
    """Freeze each test's latest cost for `run --durations`, so that all shards arrive at one plan."""
    tests: dict[str, dict[str, StoredCell]] = {}
    for entry in Store(history).latest_columns() if history else ():
        for test, cell in entry.costs():
            tests.setdefault(test, {}).setdefault(entry.name, cell)
    write_record(file, Measurements(tests))
