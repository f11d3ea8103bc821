"""Draw each row of a bench.json as its speed-up over its fastest peer."""

import argparse
import math
import re
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jinja2

from kernlane.model.timings import Benchmark, BenchmarkRow
from kernlane.report.shorten import shown
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import TEXT_STAMP, DamagedFileError, read_record, write_text
from kernlane.util.text import one_line

# The chart has a background of its own, since not every browser tells an image the page's theme.
_TEMPLATE = """\
{% set width, left, longest, top, step = 830, 290, 350, 58, 17 %}
{% set unit, bottom = longest / most, top + step * (bars[-1].line + 1) %}
{% macro x(factor) %}{{ (left + unit * factor) | round(1) }}{% endmacro %}
<!-- {{ stamp }} -->
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {{ width }} {{ bottom + 34 }}" width="{{ width }}">
<title>{{ title }}</title>
<style>
svg { --page: #fff; --ink: #1f2328; --dim: #59636e; --grid: #d1d9e0; --win: #218bff; --loss: #bc4c00 }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --ink: #f0f6fc; --dim: #9198a1; --grid: #30363d; --win: #1f6feb; --loss: #f0883e }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
.title { font-size: 15px; font-weight: 600 } .dim { fill: var(--dim) }
.page { fill: var(--page) } .win { fill: var(--win) } .loss { fill: var(--loss) }
.grid { stroke: var(--grid) } .par { stroke: var(--ink) }
.verdict { stroke: var(--page); stroke-width: 5; stroke-linejoin: round; paint-order: stroke }
</style>
<rect class="page" width="100%" height="100%" rx="6"/>
<text class="title" x="12" y="24">{{ title }}</text>
{% for tick in ticks %}
<text class="dim" x="{{ x(tick) }}" y="{{ top - 10 }}" text-anchor="middle">{{ tick }}×</text>
<path class="grid" d="M{{ x(tick) }} {{ top - 4 }}V{{ bottom }}"/>
{% endfor %}
{% for bar in bars %}
<g transform="translate(0 {{ top + step * bar.line }})">
<text x="{{ left - 8 }}" y="11" text-anchor="end">{{ bar.name }}</text>
<rect class="{{ 'loss' if bar.factor < 1 else 'win' }}" x="{{ left }}" y="1" \
width="{{ (unit * bar.factor) | round(1) }}" height="12"/>
<text class="verdict" x="{{ x([bar.factor, 1] | max) }}" dx="6" y="11">\
{{ '%.2f' | format(bar.factor) }}× <tspan class="dim">{{ bar.peer }}</tspan></text>
</g>
{% endfor %}
<path class="par" d="M{{ x(1) }} {{ top - 4 }}V{{ bottom }}"/>
<text class="dim" x="12" y="{{ bottom + 22 }}">{{ caption }}</text>
</svg>
"""


@dataclass(frozen=True)
class Bar:
    name: str
    peer: str
    factor: float
    line: float


def draw(benchmark: Benchmark) -> str:
    if not benchmark.rows:
        raise UsageError("the benchmark has no rows; run it again")
    groups = groupby(benchmark.rows, lambda row: re.split("[ ,]", row.name)[0])
    numbered = [(group, row) for group, (_, rows) in enumerate(groups) for row in rows]
    bars = [_bar(row, line=index + group / 2) for index, (group, row) in enumerate(numbered)]
    most = math.ceil(max(bar.factor for bar in bars))
    versions = [f"{name} {version}" for name, version in benchmark.versions.items()]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(_TEMPLATE).render(
        stamp=TEXT_STAMP,
        title="Speed-up over each row's fastest peer; below 1×, the peer is faster",
        caption=shown(", ".join([benchmark.gpu, *versions]), 120),
        bars=bars,
        most=most,
        ticks=range(1, most + 1, math.ceil(most / 12)),
    )


def _bar(row: BenchmarkRow, line: float) -> Bar:
    if not row.ours:
        raise UsageError(f"the row {row.name!r} failed its check; fix it, and run the benchmark again")
    if not row.peers:
        raise UsageError(f"the row {row.name!r} has no peer; run the benchmark without --no-peers")
    peer = min(row.peers, key=lambda name: row.peers[name].microseconds)
    factor = row.peers[peer].microseconds / row.ours.microseconds
    return Bar(shown(row.name, 42), shown(peer, 25), factor, line)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("bench", type=Path, help="a bench.json, from `nox -s bench`")
    parser.add_argument("svg", type=Path, help="the file to write")
    arguments = parser.parse_args(words)
    try:
        if arguments.svg.suffix != ".svg":
            raise UsageError(f"{arguments.svg} does not end in .svg; name the chart's file")
        write_text(arguments.svg, draw(read_record(arguments.bench, Benchmark)))
    except (DamagedFileError, UsageError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {one_line(str(error))}\n")


if __name__ == "__main__":
    main()
