"""Rewrite the tables and the chart of the README and the docs from a bench.json.

A table stands between `<!-- rows: PATTERN -->` and `<!-- end of rows -->`, and holds the rows whose names
begin with a match of the pattern. After `rows and losses:`, it also holds every row that a peer wins.
"""

import argparse
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.model.timings import Benchmark, BenchmarkRow, Timing
from kernlane.util.errors import KernlaneError, UsageError
from kernlane.util.stamped_files import read_record, write_text
from kernlane.util.text import one_line

from .chart import draw

_EARLIER_PEERS = Path(__file__).with_name("earlier_peers.toml")
_PAGE, _README, _CHART = "docs/kernels/benchmarks.md", "README.md", "docs/kernels/speed.svg"
_TABLE = re.compile(r"(<!-- rows( and losses)?: (.+) -->\n)(?s:.*?)(<!-- end of rows -->)")
_TIE = 0.97  # Two cards of one model differ by this much.


@dataclass(frozen=True)
class _Memory:
    scratch_bytes: int | None = None


@dataclass(frozen=True)
class _RowMemory:
    name: str
    ours: _Memory = _Memory()


@dataclass(frozen=True)
class _Memories:
    """The part of bench.json that the pipeline's reports leave out."""

    rows: tuple[_RowMemory, ...]


def with_earlier_peers(benchmark: Benchmark) -> Benchmark:
    """A peer that this run timed keeps this run's time."""
    earlier = tomllib.loads(_EARLIER_PEERS.read_text(encoding="utf-8")).get(benchmark.gpu, {})

    def completed(row: BenchmarkRow) -> BenchmarkRow:
        times = earlier.get(row.name, {}).items()
        absent = {name: Timing(time) for name, time in times if name.partition(",")[0] not in row.peers}
        return replace(row, peers=row.peers | absent)

    return replace(benchmark, rows=tuple(map(completed, benchmark.rows)))


def rewrite(bench: Path, root: Path) -> None:
    benchmark = with_earlier_peers(read_record(bench, Benchmark))
    scratch = {row.name: row.ours.scratch_bytes for row in read_record(bench, _Memories).rows}
    if faults := [*benchmark.problems, *(f"{row.name}: {row.error}" for row in benchmark.rows if row.error)]:
        raise UsageError(f"{faults[0]}; mend that, and run the benchmark again")
    pages = {name: (root / name).read_text(encoding="utf-8") for name in (_PAGE, _README)}
    patterns = [match[3] for match in _TABLE.finditer(pages[_PAGE])]
    for row in benchmark.rows:
        if not any(re.match(pattern, row.name) for pattern in patterns):
            raise UsageError(f"no table of {_PAGE} takes the row {row.name!r}; add it to a table's pattern")

    def filled(match: re.Match[str]) -> str:
        is_short = bool(match[2])
        rows = [r for r in benchmark.rows if re.match(match[3], r.name) or (is_short and _is_lost(r))]
        if not rows:
            raise UsageError(f"no row matches {match[3]!r}; run the whole benchmark")
        return f"{match[1]}{_table(rows, None if is_short else scratch)}{match[4]}"

    pages = {name: _TABLE.sub(filled, text) for name, text in pages.items()}
    write_text(root / _CHART, draw(replace(benchmark, rows=tuple(r for r in benchmark.rows if r.peers))))
    for name, text in pages.items():
        (root / name).write_text(text, encoding="utf-8")


def _table(rows: list[BenchmarkRow], scratch: dict[str, int | None] | None) -> str:
    """Without `scratch`, it is the README's short form."""
    columns = {"row": "---", "floor": "---:", "kernlane": "---:", "fastest peer": "---", "speed-up": "---:"}
    if scratch is not None and any(len(row.peers) > 1 for row in rows):
        columns["other peers"] = "---"
    if scratch and any((scratch[row.name] or 0) >= 2**20 for row in rows):
        columns["scratch MiB"] = "---:"
    cells = [_cells(row, (scratch or {}).get(row.name)) for row in rows]
    lines = [list(columns), list(columns.values()), *([row[name] for name in columns] for row in cells)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cells(row: BenchmarkRow, scratch_bytes: int | None) -> dict[str, str]:
    ranked = sorted((timing.microseconds, name) for name, timing in row.peers.items())
    fastest, *others = [_peer(name, time) for time, name in ranked] or ["none measured"]
    speed_up = "" if (factor := _speed_up(row)) is None else f"{factor:.2f}×"
    return {
        "row": row.name,
        "floor": _time(row.floor_microseconds),
        "kernlane": _time(row.ours.microseconds) if row.ours else "",
        "fastest peer": fastest,
        "speed-up": f"**{speed_up}**" if _is_lost(row) else speed_up,
        "other peers": "; ".join(others),
        "scratch MiB": "" if scratch_bytes is None else f"{scratch_bytes / 2**20:,.0f}",
    }


def _speed_up(row: BenchmarkRow) -> float | None:
    times = [peer.microseconds for peer in row.peers.values()]
    return min(times) / row.ours.microseconds if row.ours and times else None


def _is_lost(row: BenchmarkRow) -> bool:
    return (_speed_up(row) or 1) < _TIE


def _peer(label: str, microseconds: float) -> str:
    name, _, remark = label.partition(", ")
    return f"{name} {_time(microseconds)} {remark}".strip()


def _time(microseconds: float) -> str:
    return f"{microseconds:,.{1 if microseconds < 99.95 else 0}f}"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.add_argument("bench", type=Path, help="the bench.json of a whole `nox -s bench`")
    try:
        rewrite(parser.parse_args(words).bench, Path.cwd())
    except (KernlaneError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {one_line(str(error))}\n")


if __name__ == "__main__":
    main()
