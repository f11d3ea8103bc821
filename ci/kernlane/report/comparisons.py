"""The tables of `bench --against` and `compile --against`, as plain text."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernlane.model.machine_code import CodeChange, CodeComparison
from kernlane.model.matrix import Matrix
from kernlane.model.results import State
from kernlane.model.timings import Benchmark, BenchmarkRow, Pace

_STATES = {Pace.SLOWER: State.FAILED, Pace.UNCLEAR: State.FLAKY, Pace.FASTER: State.PASSED, Pace.SAME: None}


@dataclass(frozen=True)
class Line:
    subject: str
    verdict: str
    state: State | None  # The one to colour the verdict by.
    figures: list[str]


@dataclass(frozen=True)
class Comparison:
    title: str
    header: list[str]  # Of the figures.
    lines: list[Line]


def comparisons(matrix: Matrix) -> Iterator[Comparison]:
    yield from (_speed(benchmark) for benchmark in matrix.benchmarks if benchmark.against and benchmark.rows)
    yield from (_code(comparison) for comparison in matrix.machine_code if comparison.changes)


def _speed(benchmark: Benchmark) -> Comparison:
    rows = sorted(benchmark.rows, key=lambda row: -row.against.ratio if row.against else 0)
    return Comparison(
        f"speed on {benchmark.gpu} against {benchmark.against}, threshold {benchmark.threshold_percent:g}%",
        ["base µs", "µs", "ratio", "99% interval", "rounds", "dropped samples"],
        list(map(_speed_line, rows)),
    )


def _speed_line(row: BenchmarkRow) -> Line:
    dropped = f"{row.dropped_samples:,}"
    if not (ratio := row.against):
        why = "it failed" if row.error else row.not_compared
        return Line(row.name, ": ".join(filter(None, ["not compared", why])), None, [*"-----", dropped])
    times = [f"{ratio.base_microseconds:,.1f}", f"{ratio.microseconds:,.1f}"]
    figures = [
        *times,
        f"{ratio.ratio:.3f}",
        f"{ratio.low:.3f} to {ratio.high:.3f}",
        str(ratio.rounds),
        dropped,
    ]
    return Line(row.name, ratio.verdict, _STATES[ratio.verdict], figures)


def _code(comparison: CodeComparison) -> Comparison:
    spill_state = State.FAILED if comparison.fail_new_spills else State.FLAKY
    return Comparison(
        f"machine code of {comparison.column} against {comparison.against}",
        ["registers", "spilled bytes", "shared bytes", "changed settings", "case of these figures"],
        [_code_line(change, count, spill_state) for change, count in comparison.by_kernel()],
    )


def _code_line(change: CodeChange, count: int, spill_state: State) -> Line:
    before, after = (
        [f"{value:,}" for value in (k.registers, k.spilled_bytes, k.shared_bytes)] if k else ["-"] * 3
        for k in (change.before, change.after)
    )
    figures = [*map("{} → {}".format, before, after), f"{count:,}", change.case]
    if change.has_new_spills:
        return Line(change.kernel, "new spills", spill_state, figures)
    verdict = "changed" if change.before and change.after else "new" if change.after else "gone"
    return Line(change.kernel, verdict, None, figures)
