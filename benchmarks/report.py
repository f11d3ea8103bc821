"""The benchmark's JSON file and its table."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich import box
from rich.table import Table

from kernlane.util.stamped_files import STAMP, write_text

from .measure import Failure, Result, Timings


@dataclass(frozen=True)
class Machine:
    gpu: str
    versions: dict[str, str]
    bytes_per_microsecond: float
    flops_per_microsecond: float
    started: str = field(default_factory=lambda: datetime.datetime.now(datetime.UTC).isoformat())

    def floor(self, result: Result) -> float:
        return max(result.bytes_moved / self.bytes_per_microsecond, result.flops / self.flops_per_microsecond)


def write_json(path: Path, machine: Machine, outcomes: Sequence[Result | Failure]) -> None:
    rows = [
        asdict(outcome)
        | ({"floor_microseconds": machine.floor(outcome)} if isinstance(outcome, Result) else {})
        for outcome in outcomes
    ]
    write_text(path, json.dumps({**STAMP, **asdict(machine), "rows": rows}, indent=1) + "\n")


def table(machine: Machine, outcomes: Sequence[Result | Failure]) -> Table:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    rates = (
        f"{machine.bytes_per_microsecond / 1e6:.2f} TB/s, {machine.flops_per_microsecond / 1e6:.0f} TFLOP/s"
    )
    rendered = Table("row", title=f"{machine.gpu}, {rates}; {versions}", box=box.SIMPLE_HEAD)
    for heading in ("floor µs", "µs", "× ours", "host µs", "new shape", "first call s", "scratch MiB"):
        rendered.add_column(heading, justify="right")
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            rendered.add_row(outcome.name, "FAILED")
            continue
        rendered.add_row(outcome.name, f"{machine.floor(outcome):.1f}", *_cells(outcome.ours, outcome.ours))
        for name, peer in outcome.peers.items():
            rendered.add_row(f"  {name}", "", *_cells(peer, outcome.ours), style="dim")
    return rendered


def _cells(timings: Timings, ours: Timings) -> list[str]:
    return [
        f"{timings.microseconds:.1f}",
        "" if timings is ours else f"{timings.microseconds / ours.microseconds:.2f}",
        f"{timings.host_microseconds:.0f}",
        f"{timings.new_shape_host_microseconds:.0f}" if timings is ours else "",
        f"{timings.first_call_seconds:.1f}",
        f"{timings.scratch_bytes / 2**20:.0f}",
    ]
