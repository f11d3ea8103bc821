"""Earlier runs, and what has changed since them."""

import datetime
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernlane.history.benchmark_trends import row_pasts, slower_rows, vanished_rows
from kernlane.history.entries import BenchmarkEntry, ColumnEntry, Entry, benchmark_entry, column_entry
from kernlane.history.store import Store
from kernlane.history.trends import WINDOW, column_trends
from kernlane.model.matrix import Matrix, Measurements, StoredCell
from kernlane.model.trends import Change, Trend
from kernlane.util.stamped_files import write_record


def with_history(
    matrix: Matrix, folder: Path, *, fail_slower: bool, keep: int | None = None, is_chosen: bool = False
) -> Matrix:
    """Compare the matrix with the runs before it, and add it to them.

    `keep` is how many runs of each name stay. `is_chosen` says that the user named the columns to expect.
    """
    store, now = Store(folder), datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    columns = [column_entry(column, now) for column in matrix.columns if column.results]
    files = Counter(benchmark.gpu for benchmark in matrix.benchmarks)
    benchmarks = [benchmark_entry(benchmark, now, files[benchmark.gpu]) for benchmark in matrix.benchmarks]
    matrix = _with_test_trends(matrix, columns, store)
    matrix = _with_benchmark_trends(matrix, benchmarks, store, fail_slower=fail_slower)
    changes = [*matrix.changes, *_absent_cards(matrix, [*columns, *benchmarks], store, is_chosen=is_chosen)]
    changes.sort(key=lambda change: list(Trend).index(change.trend))
    problems = list(matrix.problems)
    try:
        for entry in (*columns, *(benchmark for benchmark in benchmarks if benchmark.timings)):
            store.add(entry)
            if keep:
                store.prune(entry, keep * (1 if isinstance(entry, ColumnEntry) else files[entry.name]))
    except OSError as error:
        problems.append(f"this run is not in the history: {error}")
    notes = (*matrix.notes, *dict.fromkeys(store.complaints))
    return replace(matrix, problems=tuple(problems), notes=notes, changes=tuple(changes))


def _with_test_trends(matrix: Matrix, entries: Sequence[ColumnEntry], store: Store) -> Matrix:
    changes, notes, pasts = list(matrix.changes), list(matrix.notes), {}
    for entry in entries:
        earlier = store.before(entry, ColumnEntry)
        if last := next(earlier, None):
            pasts[entry.name], found = column_trends(entry, itertools.chain([last], earlier))
            changes += found
        else:
            notes.append(f"the history has no earlier run of {entry.name}")
    columns = tuple(replace(column, past=pasts.get(column.name)) for column in matrix.columns)
    return replace(matrix, columns=columns, notes=tuple(notes), changes=tuple(changes))


def _with_benchmark_trends(
    matrix: Matrix, entries: Sequence[BenchmarkEntry], store: Store, *, fail_slower: bool
) -> Matrix:
    changes, pasts, recent = list(matrix.changes), [], {}
    for entry in entries:
        recent[entry.name] = list(itertools.islice(store.before(entry, BenchmarkEntry), WINDOW))
        pasts.append(row_pasts(entry, recent[entry.name]))
        changes += slower_rows(entry.name, pasts[-1], is_bad=fail_slower)
    for card, earlier in recent.items():
        changes += vanished_rows(card, [file for file in matrix.benchmarks if file.gpu == card], earlier)
    return replace(matrix, changes=tuple(changes), benchmark_pasts=tuple(pasts))


def _absent_cards(matrix: Matrix, entries: list[Entry], store: Store, *, is_chosen: bool) -> Iterator[Change]:
    """The columns and benchmarks that recent runs had, and this one has not at all."""
    names = {column.name for column in matrix.columns}
    columns = [pair for pair in store.left_behind(entries, ColumnEntry, WINDOW) if pair[0].name not in names]
    if is_chosen and any(age <= 1 for _, age in columns):
        return  # A run of fewer cards on purpose, as for a pull request.
    for column, _ in () if is_chosen else columns:
        yield Change(Trend.VANISHED, column.name, "(every test)", f"no run was given; it ran {column}")
    for benchmark, _ in store.left_behind(entries, BenchmarkEntry, WINDOW):
        detail = f"no bench.json was given; it ran {benchmark.time}"
        yield Change(Trend.VANISHED, benchmark.name, "(every benchmark)", detail)


def write_durations(history: Path | None, file: Path) -> None:
    """Freeze each test's latest cost for `run --durations`, so that all shards arrive at one plan."""
    tests: dict[str, dict[str, StoredCell]] = {}
    for entry in Store(history).latest_columns() if history else ():
        for test, cell in entry.costs():
            tests.setdefault(test, {}).setdefault(entry.name, cell)
    write_record(file, Measurements(tests))
