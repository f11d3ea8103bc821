"""What a report says, as plain text. The terminal and Markdown only lay it out."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from kernlane.config.request import Kind
from kernlane.model.hardware import GIB
from kernlane.model.manifest import Manifest
from kernlane.model.matrix import Column, Matrix, Verdict, count_states
from kernlane.model.results import CompiledKernel, Result, State, file_of
from kernlane.model.trends import Trend
from kernlane.util.text import counted, first_line

_MAX_ENTRIES = 30
_MAX_FILES = 200
_NEAR_THE_EDGE = 0.9
# In a dumped stack, these bury the test's own frames.
_HARNESS_FRAMES = re.compile(
    r'^  File "(<.*>|.*/(_?pytest|pluggy|xdist|execnet|kernlane/testing)/.*)", line \d+ in .*\n?',
    re.MULTILINE,
)


@dataclass(frozen=True)
class Cell:
    text: str
    state: State | None = None  # The one to colour it by.


@dataclass(frozen=True)
class Table:
    header: list[str]
    groups: list[list[list[Cell]]]  # Rows, in groups to be ruled off from each other.


@dataclass(frozen=True)
class Entry:
    title: str
    detail: str = ""
    log: str = ""
    command: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    entries: list[Entry]


@dataclass(frozen=True)
class Summary:
    verdict: Verdict
    totals: str
    problems: list[str]
    tables: list[Table]
    sections: list[Section]


@functools.lru_cache(maxsize=1)  # The files and the terminal ask for the same one.
def summarise(matrix: Matrix) -> Summary:
    results = [result for column in matrix.columns for result in column.results.values()]
    tables = [_results_table(matrix), _kernels_table(matrix)]
    return Summary(
        verdict=matrix.verdict,
        totals=", ".join([_tally(results).text if results else "nothing ran", *_bad_benchmarks(matrix)]),
        problems=[*matrix.all_problems(), *matrix.notes],
        tables=[table for table in tables if table.groups],
        sections=[section for section in _sections(matrix) if section.entries],
    )


def _bad_benchmarks(matrix: Matrix) -> list[str]:
    counts = {
        "failed": sum(bool(row.error) for benchmark in matrix.benchmarks for row in benchmark.rows),
        "slower": sum(change.trend is Trend.SLOWER for change in matrix.changes),
    }
    return [counted(count, f"{how} benchmark") for how, count in counts.items() if count]


def facts(column: Column) -> dict[str, str]:
    """What the column ran on and with, as far as that is known."""
    return {name: value for name, read in (_HEAD | _FOOT).items() if (value := read(column))}


def _results_table(matrix: Matrix) -> Table:
    columns = matrix.columns
    files: dict[str, list[list[Result]]] = defaultdict(lambda: [[] for _ in columns])
    for index, column in enumerate(columns):
        for result in column.results.values():
            files[file_of(result.id)][index].append(result)
    # Where there are too many to show, the worst are kept.
    by_state = sorted(files, key=lambda file: min(r.state.rank for cell in files[file] for r in cell))
    rows = [[Cell(file), *map(_tally, files[file])] for file in sorted(by_state[:_MAX_FILES])]
    if len(files) > _MAX_FILES:
        rows.append(
            [Cell(f"and {counted(len(files) - _MAX_FILES, 'more file')}"), *(Cell("") for _ in columns)]
        )
    totals = [[Cell("total"), *(_tally(column.results.values()) for column in columns)]]
    groups = [_fact_rows(columns, _HEAD), rows, totals + _fact_rows(columns, _FOOT)] if rows else []
    return Table(["", *(column.name for column in columns)], groups)


def _tally(results: Iterable[Result]) -> Cell:
    counts = count_states(results)
    # Skips beside passes are routine, and should not colour the cell.
    worst = next((state for state in counts if state is not State.SKIPPED), State.SKIPPED)
    return Cell(", ".join(f"{count:,} {state}" for state, count in counts.items()) or "-", worst)


def _fact_rows(columns: Iterable[Column], facts: Mapping[str, Callable[[Column], str]]) -> list[list[Cell]]:
    values = {name: [read(column) for column in columns] for name, read in facts.items()}
    return [[Cell(name), *(Cell(value or "-") for value in row)] for name, row in values.items() if any(row)]


def _from_manifests(read: Callable[[Manifest], str | None]) -> Callable[[Column], str]:
    return lambda column: ", ".join(dict.fromkeys(filter(None, map(read, column.manifests))))


def _hardware(manifest: Manifest) -> str:
    if manifest.kind is Kind.GPU:
        return manifest.machine.gpus[0].name
    return "compiled only" if manifest.kind is Kind.COMPILE else "Triton's interpreter"


def _stack(manifest: Manifest) -> str:
    if manifest.image:
        return f"{manifest.image.name} in {manifest.engine}"
    return f"{'unpinned' if manifest.unpinned else manifest.target.stack}, on the host"


def _tolerance(column: Column) -> str:
    shares = [
        r.tolerance_used for r in column.results.values() if r.tolerance_used is not None and r.state.is_pass
    ]
    return f"{max(shares):.0%}" if shares else ""


def _memory(column: Column) -> str:
    peak = max((result.peak_gpu_bytes or 0 for result in column.results.values()), default=0)
    return f"{peak / GIB:.2f} GiB" if peak else ""


_HEAD = {
    "ran on": lambda column: "imported JUnit" if column.imports else _from_manifests(_hardware)(column),
    "commit": _from_manifests(lambda manifest: str(manifest.source)),
    "started": lambda column: min((manifest.started for manifest in column.manifests), default=""),
    "driver": _from_manifests(lambda manifest: manifest.machine.driver),
    "CUDA": _from_manifests(lambda manifest: manifest.versions.get("cuda")),
    "stack": _from_manifests(_stack),
    "torch": _from_manifests(lambda manifest: manifest.versions.get("torch")),
    "triton": _from_manifests(lambda manifest: manifest.versions.get("triton")),
}
_FOOT = {"most tolerance used": _tolerance, "peak GPU memory": _memory}


def _kernels_table(matrix: Matrix) -> Table:
    groups = []
    for column in matrix.columns:
        kernels: dict[str, set[CompiledKernel]] = defaultdict(set)
        for kernel in (kernel for result in column.results.values() for kernel in result.kernels):
            kernels[kernel.name].add(kernel)
        if kernels:
            groups.append([_kernel_row(column, name, kernels[name]) for name in sorted(kernels)])
    return Table(
        ["target", "kernel", "settings", "most shared bytes", "most registers", "most spilled bytes"], groups
    )


def _kernel_row(column: Column, name: str, variants: set[CompiledKernel]) -> list[Cell]:
    target = column.manifests[0].target
    shared = f"{max(kernel.shared_bytes for kernel in variants):,} of {target.shared_bytes:,}"
    registers = max(kernel.registers for kernel in variants)
    spilled = max(kernel.spilled_bytes for kernel in variants)
    return [Cell(str(value)) for value in (target.name, name, len(variants), shared, registers, spilled)]


def _sections(matrix: Matrix) -> Iterator[Section]:
    cells: dict[State, list[tuple[str, Result]]] = {state: [] for state in State}
    for column in matrix.columns:
        for result in column.results.values():
            cells[result.state].append((column.name, result))
    skipped, passed = cells[State.SKIPPED], cells[State.PASSED]
    yield _section("Skipped", _by_reason((c, r) for c, r in skipped if not r.undeclared_skip))
    yield _section("Undeclared skips", _by_reason((c, r) for c, r in skipped if r.undeclared_skip))
    yield _section("Ran on no column", _by_function(matrix.ran_nowhere()))
    yield _section("Expected failures", _by_reason(cells[State.XFAILED]))
    yield _section("Passed, with a remark", _by_reason((c, r) for c, r in passed if r.message))
    yield _section("Passed near the edge of a tolerance", _near_the_edge(passed + cells[State.FLAKY]))
    yield _section("Missing", _by_reason(cells[State.MISSING]))
    for trend in reversed(Trend):
        changes = [change for change in matrix.changes if change.trend is trend]
        yield _section(trend.capitalize(), [Entry(f"{c.where}: {c.subject}: {c.detail}") for c in changes])
    wrong = [(benchmark.gpu, row) for benchmark in matrix.benchmarks for row in benchmark.rows if row.error]
    yield _section("Failed benchmarks", [Entry(f"{gpu}: {row.name}", row.error) for gpu, row in wrong])
    yield _section("Flaky", itertools.starmap(_entry, cells[State.FLAKY]), len(cells[State.FLAKY]))
    bad = [cell for state in State if state.is_bad for cell in cells[state]]
    yield _section("Bad", itertools.starmap(_entry, bad), len(bad))


def _entry(column: str, result: Result) -> Entry:
    stack_is_in_both = result.state is State.TIMEOUT and "most recent call first" in result.message
    output = "" if stack_is_in_both else result.output
    detail = _HARNESS_FRAMES.sub("", f"{result.message}\n\n{output}").strip()
    return Entry(f"{column}: {result.state}: {result.id}", detail, result.log, result.repro)


def _near_the_edge(cells: Iterable[tuple[str, Result]]) -> list[Entry]:
    shares = ((result.tolerance_used or 0, column, result.id) for column, result in cells)
    near = sorted((share for share in shares if share[0] >= _NEAR_THE_EDGE), reverse=True)
    return [Entry(f"{column}: {share:.0%} used by {test}") for share, column, test in near]


def _by_reason(cells: Iterable[tuple[str, Result]]) -> list[Entry]:
    groups = defaultdict(list)
    for column, result in cells:
        groups[column, first_line(result.message) or "no reason given"].append(result.id)
    return [
        Entry(f"{column}: {reason} ({tests[0] if len(tests) == 1 else counted(len(tests), 'test')})")
        for (column, reason), tests in groups.items()
    ]


def _by_function(tests: Iterable[str]) -> list[Entry]:
    groups = defaultdict(list)
    for test in tests:
        groups[test.partition("[")[0]].append(test)
    return [
        Entry(cases[0] if len(cases) == 1 else f"{name} ({len(cases)} cases)")
        for name, cases in groups.items()
    ]


def _section(title: str, entries: Iterable[Entry], count: int | None = None) -> Section:
    """With `count`, only the entries that are kept are made."""
    if count is None:
        count = len(entries := list(entries))
    more = [Entry(f"and {count - _MAX_ENTRIES:,} more, in matrix.json")] if count > _MAX_ENTRIES else []
    return Section(title, [*itertools.islice(entries, _MAX_ENTRIES), *more])
