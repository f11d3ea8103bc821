"""What a report says, as plain text. The terminal and Markdown only lay it out."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from kernlane.config.request import Kind
from kernlane.model.hardware import GIB
from kernlane.model.manifest import Manifest
from kernlane.model.matrix import Column, Matrix, Verdict, count_states
from kernlane.model.results import CompiledKernel, Result, State, file_of
from kernlane.model.stacks import without_harness
from kernlane.model.trends import Change, Trend
from kernlane.report.causes import Cause, age_of, analyse
from kernlane.report.causes.parameters import function_of
from kernlane.report.comparisons import Comparison, comparisons
from kernlane.report.shorten import shown
from kernlane.util.text import counted, first_line

_MAX_ENTRIES = 30
_MAX_FILES = 200
_NEAR_THE_EDGE = 0.9
_MAX_CAUSES = 1000
_OF_KERNELS = (Trend.NEW_SPILLS, Trend.SURVIVORS)
_IN_THE_HEADING = (Trend.NEWLY_FAILING, Trend.STILL_FAILING, Trend.VANISHED)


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
    commands: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()  # Lines between the title and the detail.

    def in_one_line(self) -> "Entry":
        """A cause's last remark names its example."""
        return Entry(" · ".join([shown(self.title), *map(shown, self.remarks[-1:])]))


@dataclass(frozen=True)
class Section:
    title: str
    entries: list[Entry]


@dataclass(frozen=True)
class Summary:
    verdict: Verdict
    totals: str
    causes: Section
    problems: list[str]
    tables: list[Table]
    sections: list[Section]


@functools.lru_cache(maxsize=1)  # The files and the terminal ask for the same one.
def summarise(matrix: Matrix) -> Summary:
    results = [result for column in matrix.columns for result in column.results.values()]
    tables = [_results_table(matrix), _kernels_table(matrix), *map(_comparison_table, comparisons(matrix))]
    counts = [_tally(results).text if results else "nothing ran"]
    if unaffected := sum(len(column.unaffected) for column in matrix.columns):
        counts.append(f"{unaffected:,} unaffected")
    counts += _beyond_tests(matrix)
    causes = analyse(matrix).causes
    return Summary(
        verdict=matrix.verdict,
        totals="; ".join(filter(None, [", ".join(counts), _news(matrix)])),
        causes=_section(counted(len(causes), "cause"), map(_cause, causes), len(causes), _MAX_CAUSES),
        problems=[*matrix.all_problems(), *matrix.notes],
        tables=[table for table in tables if table.groups],
        sections=[section for section in _sections(matrix) if section.entries],
    )


def _beyond_tests(matrix: Matrix) -> list[str]:
    counts = {
        "failed": sum(bool(row.error) for benchmark in matrix.benchmarks for row in benchmark.rows),
        "slower": len({(c.where, c.subject) for c in matrix.changes if c.trend is Trend.SLOWER}),
    }
    trends = Counter(change.trend for change in matrix.changes)
    kernels = [f"{counted(trends[trend], 'kernel')} with {trend}" for trend in _OF_KERNELS if trends[trend]]
    return [counted(count, f"{how} benchmark") for how, count in counts.items() if count] + kernels


def _news(matrix: Matrix) -> str:
    counts = Counter(change.trend for change in matrix.changes)
    return ", ".join(f"{counts[trend]:,} {trend}" for trend in _IN_THE_HEADING if counts[trend])


def _cause(cause: Cause) -> Entry:
    column, result, signature = cause.example
    count = f"{cause.age.upper()}: {cause.tally}" if cause.age else cause.tally
    remarks = [
        f"{cause.subject}: {cause.scope}" if len(cause.cells) > 1 or cause.passes_elsewhere else "",
        signature.place and f"raised at {signature.place}",
        cause.since,
        f"{'smallest case: ' * (len(cause.tests) > 1)}{column.name}: {result.state}: {result.id}",
    ]
    commands = tuple(filter(None, [result.repro, cause.bisect]))
    return Entry(
        f"{count}: {cause.summary}", detail_of(result), result.log, commands, tuple(filter(None, remarks))
    )


def grouped_changes(changes: Iterable[Change]) -> list[tuple[Change, int]]:
    """The cases of one test function that changed alike, as one change to the function, with their number."""
    groups = defaultdict(list)
    for change in changes:
        groups[change.trend, change.where, function_of(change.subject), change.detail].append(change)
    return [
        (replace(first, subject=function) if others else first, 1 + len(others))
        for (_, _, function, _), (first, *others) in groups.items()
    ]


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
    rows = [[Cell(file), *map(_tally, files[file], columns)] for file in sorted(by_state[:_MAX_FILES])]
    if len(files) > _MAX_FILES:
        rows.append(
            [Cell(f"and {counted(len(files) - _MAX_FILES, 'more file')}"), *(Cell("") for _ in columns)]
        )
    totals = [[Cell("total"), *(_tally(column.results.values(), column) for column in columns)]]
    groups = [_fact_rows(columns, _HEAD), rows, totals + _fact_rows(columns, _FOOT)] if rows else []
    return Table(["", *(column.name for column in columns)], groups)


def _tally(results: Collection[Result], column: Column | None = None) -> Cell:
    counts = count_states(results)
    # Skips beside passes are routine, and should not colour the cell.
    worst = next((state for state in counts if state is not State.SKIPPED), State.SKIPPED)
    parts = [f"{count:,} {state}" for state, count in counts.items()]
    if column and column.past and worst.is_bad:
        ages = Counter(onset.is_new for result in results if (onset := column.onset(result.id)))
        parts[sum(state.is_bad for state in counts) - 1] += f" ({age_of(ages[True], ages[False])})"
    return Cell(", ".join(parts) or "-", worst)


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


def _unaffected(column: Column) -> str:
    return counted(len(column.unaffected), "test") if column.unaffected else ""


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
_FOOT = {"unaffected": _unaffected, "most tolerance used": _tolerance, "peak GPU memory": _memory}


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


def _comparison_table(comparison: Comparison) -> Table:
    rows = [
        [Cell(line.subject), Cell(line.verdict, line.state), *map(Cell, line.figures)]
        for line in comparison.lines
    ]
    return Table([comparison.title, "verdict", *comparison.header], [rows])


def _sections(matrix: Matrix) -> Iterator[Section]:
    cells: dict[State, list[tuple[str, Result]]] = {state: [] for state in State}
    for column in matrix.columns:
        for result in column.results.values():
            cells[result.state].append((column.name, result))
    skipped, passed = cells[State.SKIPPED], cells[State.PASSED]
    yield _section("Why tests ran", _why_run(matrix))
    yield _section("Skipped", _by_reason((c, r) for c, r in skipped if not r.undeclared_skip))
    yield _section("Undeclared skips", _by_reason((c, r) for c, r in skipped if r.undeclared_skip))
    yield _section("Ran on no column", _by_function(matrix.ran_nowhere()))
    yield _section("Expected failures", _by_reason(cells[State.XFAILED]))
    yield _section("Passed, with a remark", _by_reason((c, r) for c, r in passed if r.message))
    yield _section("Passed near the edge of a tolerance", _near_the_edge(passed + cells[State.FLAKY]))
    yield _section("Missing", _by_reason(cells[State.MISSING]))
    changes = grouped_changes(matrix.changes)
    for trend in reversed(Trend):
        yield _section(trend.capitalize(), [_change(*group) for group in changes if group[0].trend is trend])
    wrong = [(benchmark.gpu, row) for benchmark in matrix.benchmarks for row in benchmark.rows if row.error]
    yield _section("Failed benchmarks", [Entry(f"{gpu}: {row.name}", row.error) for gpu, row in wrong])
    yield _section("Flaky", itertools.starmap(_entry, cells[State.FLAKY]), len(cells[State.FLAKY]))


def _change(change: Change, cases: int) -> Entry:
    return Entry(f"{change.where}: {change.subject}{f' ({cases:,} cases)' * (cases > 1)}: {change.detail}")


def _entry(column: str, result: Result) -> Entry:
    return Entry(f"{column}: {result.state}: {result.id}", detail_of(result), result.log)


def detail_of(result: Result) -> str:
    return without_harness(full_text(result)).strip()


def full_text(result: Result) -> str:
    stack_is_in_both = result.state is State.TIMEOUT and "most recent call first" in result.message
    return result.message if stack_is_in_both else f"{result.message}\n\n{result.output}".strip()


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


def _why_run(matrix: Matrix) -> list[Entry]:
    cells = ((column.name, result) for column in matrix.columns for result in column.results.values())
    return _by_reason((column, replace(r, message=r.reason)) for column, r in cells if r.reason)


def _by_function(tests: Iterable[str]) -> list[Entry]:
    groups = defaultdict(list)
    for test in tests:
        groups[function_of(test)].append(test)
    return [
        Entry(cases[0] if len(cases) == 1 else f"{name} ({len(cases)} cases)")
        for name, cases in groups.items()
    ]


def _section(
    title: str, entries: Iterable[Entry], count: int | None = None, most: int = _MAX_ENTRIES
) -> Section:
    """With `count`, only the entries that are kept are made."""
    if count is None:
        count = len(entries := list(entries))
    more = [Entry(f"and {count - most:,} more, in matrix.json")] if count > most else []
    return Section(title, [*itertools.islice(entries, most), *more])
