"""`bench.json`, as it fills up. `model/timings.py` reads back the part that reports need."""

import datetime
import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kernlane.model.samples import CallTimes, CardRates, MeasuredRow
from kernlane.model.timings import Ratio
from kernlane.util.stamped_files import STAMP, write_text

_LEAST_MICROSECONDS = 0.001  # A call may be quicker than the clock's tick, and a ratio needs more than 0.


@dataclass(frozen=True)
class Figures:
    microseconds: float
    noise_microseconds: float
    host_microseconds: float | None
    new_shape_host_microseconds: float | None
    first_call_seconds: float | None
    scratch_bytes: int | None


@dataclass
class Row:
    """It has either an error or times."""

    name: str
    error: str | None = None
    bytes_moved: int | None = None
    flops: int | None = None
    ours: Figures | None = None
    peers: dict[str, Figures] | None = None
    floor_microseconds: float | None = None
    dropped_samples: int | None = None
    against: Ratio | None = None
    not_compared: str | None = None


@dataclass
class Sheet:
    gpu: str
    against: str | None = None
    threshold_percent: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    bytes_per_microsecond: float | None = None
    flops_per_microsecond: float | None = None
    started: str = field(default_factory=lambda: datetime.datetime.now(datetime.UTC).isoformat())
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: dict[str, Row] = field(default_factory=dict)

    def add_times(self, checked: MeasuredRow, timed: MeasuredRow) -> None:
        if timed.rates and self.bytes_per_microsecond is None:
            vars(self).update(vars(timed.rates))
        rates = self.rates
        self.notes += [
            f"{timed.name}: {peer} was not timed: {why}" for peer, why in timed.broken_peers.items()
        ]
        self.rows[timed.name] = Row(
            timed.name,
            bytes_moved=timed.bytes_moved,
            flops=timed.flops,
            ours=_figures(checked.ours, timed.ours, timed.mean),
            peers={
                name: _figures(checked.peers.get(name, CallTimes()), times, timed.mean)
                for name, times in timed.peers.items()
            },
            floor_microseconds=rates.floor(timed.bytes_moved, timed.flops) if rates else 0.0,
        )

    @property
    def rates(self) -> CardRates | None:
        if self.bytes_per_microsecond and self.flops_per_microsecond:
            return CardRates(self.bytes_per_microsecond, self.flops_per_microsecond)
        return None

    def write(self, path: Path, *more_problems: str) -> None:
        data = asdict(self, dict_factory=_without_none)
        data |= {"rows": list(data["rows"].values()), "problems": [*self.problems, *more_problems]}
        write_text(path, json.dumps(STAMP | data, indent=1) + "\n")


def typical_time(times: CallTimes, mean: bool) -> float:
    return max((statistics.fmean if mean else statistics.median)(_calls(times)), _LEAST_MICROSECONDS)


def _figures(checked: CallTimes, timed: CallTimes, mean: bool) -> Figures:
    # The calls of a step that evolves differ by design, so there only the samples' means show the noise.
    values = [statistics.fmean(sample.microseconds) for sample in timed.samples] if mean else _calls(timed)
    # Normal noise has the 16th and 84th percentiles one standard deviation from its median.
    percentiles = statistics.quantiles(values, n=100, method="inclusive")
    return Figures(
        typical_time(timed, mean),
        max(percentiles[83] - percentiles[15], 0) / 2,
        timed.host_microseconds,
        timed.new_shape_host_microseconds,
        checked.first_call_seconds,
        timed.scratch_bytes,
    )


def _calls(times: CallTimes) -> list[float]:
    return [time for sample in times.samples for time in sample.microseconds]


def _without_none(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None}
