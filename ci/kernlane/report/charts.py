"""What the page says of each benchmark row."""

from dataclasses import dataclass

from kernlane.model.matrix import Matrix
from kernlane.model.timings import Benchmark, BenchmarkRow, Pace
from kernlane.model.trends import RowPast

_TREND_WIDTH, _TREND_HEIGHT = 84, 20  # As in the template's viewBox.


@dataclass(frozen=True)
class Chart:
    row: BenchmarkRow
    past: RowPast | None

    @property
    def is_slower(self) -> bool:
        than_base = self.row.against and self.row.against.verdict is Pace.SLOWER
        return bool(than_base or (self.past and self.past.is_slower))

    @property
    def usual(self) -> float | None:
        return self.past.usual if self.past else None

    @property
    def fastest_peer(self) -> str:
        """The comparison with it is the least flattering."""
        return min(self.row.peers, key=lambda name: self.row.peers[name].microseconds, default="")

    @property
    def speedup(self) -> float | None:
        if not (self.row.ours and self.row.peers):
            return None
        return round(self.row.peers[self.fastest_peer].microseconds / self.row.ours.microseconds, 2)

    @property
    def why_not_judged(self) -> str:
        if self.row.against:
            return ""
        if not self.past:
            return "no history was given"
        if self.past.usual is None:
            return "it has no earlier run"
        return "its noise is not known yet" if self.past.noise is None else ""

    @property
    def trend(self) -> list[tuple[float, float]]:
        """The points of a line through its recent times. The scale starts at zero, so noise looks flat."""
        times = self.past.times if self.past else ()
        if len(times) < 2:
            return []
        step, scale = _TREND_WIDTH / (len(times) - 1), _TREND_HEIGHT / max(times)
        return [(round(n * step, 1), round(_TREND_HEIGHT - time * scale, 1)) for n, time in enumerate(times)]


def charts(matrix: Matrix) -> list[tuple[Benchmark, list[Chart]]]:
    """Wrong rows come first, then slower ones."""
    pasts = matrix.benchmark_pasts or [dict[str, RowPast]() for _ in matrix.benchmarks]
    return [
        (benchmark, sorted((Chart(row, past.get(row.name)) for row in benchmark.rows), key=_urgency))
        for benchmark, past in zip(matrix.benchmarks, pasts, strict=True)
    ]


def _urgency(chart: Chart) -> tuple[bool, bool]:
    return not chart.row.error, not chart.is_slower
