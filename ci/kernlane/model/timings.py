"""Kernel times on one card, as read from a `bench.json`."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from kernlane.model.trends import Change, Trend

_MOST = 1e15  # Far above any time, and far below where arithmetic overflows.


@dataclass(frozen=True)
class Timing:
    microseconds: float
    noise_microseconds: float | None = None  # The scatter of the samples behind it.

    def __post_init__(self) -> None:
        if not 0 < self.microseconds < _MOST:
            raise ValueError(f"microseconds must be a finite number above 0, not {self.microseconds}")
        if not 0 <= (self.noise_microseconds or 0) < _MOST:
            raise ValueError(f"noise_microseconds must be a finite number, not {self.noise_microseconds}")


class Pace(StrEnum):
    SLOWER = "slower"  # By more than the threshold, and than the noise.
    FASTER = "faster"
    SAME = "within the threshold"
    UNCLEAR = "too noisy to tell"


@dataclass(frozen=True)
class Ratio:
    """A row's time over the base's, as both were timed in turns."""

    base_microseconds: float
    microseconds: float
    ratio: float
    low: float  # Of its 99% interval.
    high: float
    rounds: int
    verdict: Pace


@dataclass(frozen=True)
class BenchmarkRow:
    name: str
    ours: Timing | None = None
    peers: dict[str, Timing] = field(default_factory=dict)
    floor_microseconds: float = 0.0
    error: str = ""  # In place of the times, where the row's result was wrong.
    dropped_samples: int = 0  # Taken while the card throttled.
    against: Ratio | None = None
    not_compared: str = ""  # Why it has no ratio.

    def __post_init__(self) -> None:
        if (self.ours is None) != bool(self.error):
            raise ValueError("give a row either ours or error")
        if not 0 <= self.floor_microseconds < _MOST:
            raise ValueError(f"floor_microseconds must be a finite number, not {self.floor_microseconds}")


@dataclass(frozen=True)
class Benchmark:
    gpu: str
    rows: tuple[BenchmarkRow, ...]
    started: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    against: str = ""  # The revision that the rows were compared with.
    threshold_percent: float = 0.0
    problems: tuple[str, ...] = ()  # Any one of them rules out green.
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len({row.name for row in self.rows}) < len(self.rows):
            raise ValueError("two rows have one name; give each its own")
        try:
            self.started_in_utc()
        except (ValueError, OverflowError):
            raise ValueError(f"write started like 2030-01-31T02:00:00Z, not {self.started!r}") from None

    def slowdowns(self) -> Iterator[Change]:
        for row in self.rows:
            if (ratio := row.against) and ratio.verdict is Pace.SLOWER:
                detail = (
                    f"{ratio.microseconds:.1f} µs, {ratio.ratio - 1:.1%} over the "
                    f"{ratio.base_microseconds:.1f} of {self.against} "
                    f"(99% interval: {ratio.low - 1:.1%} to {ratio.high - 1:.1%})"
                )
                yield Change(Trend.SLOWER, self.gpu, row.name, detail, is_bad=True)

    def started_in_utc(self) -> str | None:
        if not self.started:
            return None
        time = datetime.datetime.fromisoformat(self.started)
        return time.replace(tzinfo=time.tzinfo or datetime.UTC).astimezone(datetime.UTC).isoformat()
