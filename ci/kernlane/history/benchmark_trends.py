"""Compare a card's benchmark with those before it, which come newest first. All pure."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from kernlane.history.entries import BenchmarkEntry
from kernlane.model.timings import Benchmark, Timing
from kernlane.model.trends import Change, RowPast, Trend
from kernlane.util.text import counted

_NOISE_WIDTHS = 4
_LEAST_SLOWDOWN = 0.05  # Two cards of one model can differ by more than either's noise.
_MAD_TO_DEVIATION = 1.4826


def row_pasts(now: BenchmarkEntry, recent: Sequence[BenchmarkEntry]) -> dict[str, RowPast]:
    return {
        row: _row_past(timing, [entry.timings[row] for entry in recent if row in entry.timings])
        for row, timing in now.timings.items()
    }


def slower_rows(card: str, pasts: Mapping[str, RowPast], *, is_bad: bool) -> Iterator[Change]:
    for row, past in pasts.items():
        if past.is_slower and past.usual:
            *before, time = past.times
            detail = (
                f"{time:.1f} µs, {time / past.usual - 1:.0%} over the usual "
                f"{past.usual:.1f} ± {past.noise:.1f} of {counted(len(before), 'run')}"
            )
            yield Change(Trend.SLOWER, card, row, detail, is_bad)


def vanished_rows(card: str, files: Sequence[Benchmark], recent: Sequence[BenchmarkEntry]) -> list[Change]:
    """One card's rows may be spread over several files, each of which has an entry of its own."""
    present = {row.name for benchmark in files for row in benchmark.rows}
    last = recent[: max(len(files), recent[0].files)] if recent else ()
    absent = {row: entry for entry in reversed(last) for row in entry.timings if row not in present}
    return [
        Change(Trend.VANISHED, card, row, f"no longer timed; it ran {e.time}") for row, e in absent.items()
    ]


def _row_past(now: Timing, before: Sequence[Timing]) -> RowPast:
    times = tuple(timing.microseconds for timing in (*reversed(before), now))
    if not before:
        return RowPast(times)
    # The newer half shows a step after a gain, and the older half a slow creep.
    halves = before[: (len(before) + 1) // 2], before[len(before) // 2 :]
    usual = min(statistics.median(earlier.microseconds for earlier in half) for half in halves)
    if (noise := _noise(now, before)) is None:
        return RowPast(times, usual)
    is_slower = now.microseconds - usual > max(_NOISE_WIDTHS * noise, _LEAST_SLOWDOWN * usual)
    return RowPast(times, usual, noise, is_slower)


def _noise(now: Timing, before: Sequence[Timing]) -> float | None:
    """The larger of the scatter inside runs and between them. Without either, nothing can be told."""
    noises = [] if now.noise_microseconds is None else [now.noise_microseconds]
    if inside := [timing.noise_microseconds for timing in before if timing.noise_microseconds is not None]:
        noises.append(statistics.median(inside))
    if len(times := [timing.microseconds for timing in before]) >= 3:
        # A real change widens the first estimate, and one stray run the second.
        middle = statistics.median(times)
        around = statistics.median(abs(time - middle) for time in times)
        between = statistics.median(abs(a - b) for a, b in itertools.pairwise(times)) / math.sqrt(2)
        noises.append(_MAD_TO_DEVIATION * min(around, between))
    return max(noises, default=None)
