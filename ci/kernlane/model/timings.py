"""Kernel times on one card, as read from a `bench.json`."""

import datetime
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class BenchmarkRow:
    name: str
    ours: Timing | None = None
    peers: dict[str, Timing] = field(default_factory=dict)
    floor_microseconds: float = 0.0
    error: str = ""  # In place of the times, where the row's result was wrong.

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

    def __post_init__(self) -> None:
        if len({row.name for row in self.rows}) < len(self.rows):
            raise ValueError("two rows have one name; give each its own")
        try:
            self.started_in_utc()
        except (ValueError, OverflowError):
            raise ValueError(f"write started like 2030-01-31T02:00:00Z, not {self.started!r}") from None

    def started_in_utc(self) -> str | None:
        if not self.started:
            return None
        time = datetime.datetime.fromisoformat(self.started)
        return time.replace(tzinfo=time.tzinfo or datetime.UTC).astimezone(datetime.UTC).isoformat()
