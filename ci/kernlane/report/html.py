"""`matrix.html`: one file that makes no request. Whatever came from a test stays text."""

import base64
import functools
import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from importlib import resources

import jinja2
from markupsafe import Markup

from kernlane.config.request import Kind
from kernlane.model.matrix import Column, Matrix, count_states
from kernlane.model.results import State
from kernlane.model.timings import BenchmarkRow
from kernlane.model.trends import Trend
from kernlane.report.page_data import pack
from kernlane.report.shorten import shown
from kernlane.report.summary import Summary, facts
from kernlane.util.stamped_files import TEXT_STAMP

_TEXT_LIMIT = 2000
_UTC_TIME = re.compile(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d):\d\d\+00:00")
# These facts stand above a column's cells, under these labels. The others stand below.
_HEAD = {"driver": "driver", "CUDA": "CUDA", "torch": "torch", "triton": "triton", "stack": "image"}


@dataclass(frozen=True)
class _Head:
    column: Column
    hardware: str
    facts: dict[str, str]
    counts: dict[State, int]

    @property
    def is_compiled(self) -> bool:
        return self.column.kind is Kind.COMPILE


def render_html(matrix: Matrix, summary: Summary) -> str:
    heads = [_head(column) for column in matrix.columns]
    known = dict.fromkeys(name for head in heads for name in head.facts)
    counts = sum((Counter(head.counts) for head in heads), Counter[State]())
    urgency = list(Trend)
    style, script = _asset("page.css"), _asset("page.js")
    return _template().render(
        stamp=TEXT_STAMP,
        matrix=matrix,
        summary=summary,
        states=list(State),
        counts=counts,
        heads=heads,
        facts_above={name: label for name, label in _HEAD.items() if name in known},
        facts_below=[name for name in known if name not in _HEAD],
        compiled=sum(head.counts.get(State.PASSED, 0) for head in heads if head.is_compiled),
        wrong_rows=sum(bool(row.error) for benchmark in matrix.benchmarks for row in benchmark.rows),
        changes=sorted(matrix.changes, key=lambda change: (not change.is_bad, urgency.index(change.trend))),
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'",
        style=Markup(style),
        script=Markup(script),
        cells=Markup(pack(matrix)),
    )


def _head(column: Column) -> _Head:
    known = facts(column)
    hardware = known.pop("ran on", "hardware not recorded" if column.results else "did not run")
    hardware = "compiled only" if column.kind is Kind.COMPILE else hardware
    return _Head(column, hardware, known, count_states(column.results.values()))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "shown": shown,
        "duration": _duration,
        "readable_times": lambda text: _UTC_TIME.sub(r"\1 \2 UTC", text),
        "thousands": "{:,}".format,
        "microseconds": lambda time: f"{time:,.{0 if time >= 100 else 1}f} µs",
        "percent_of": lambda part, whole: f"{100 * part / whole if whole else 0:.1f}%",
        "against_peers": _against_peers,
    }
    return environment.from_string(_asset("page.html.jinja"))


def _as_text(value: object) -> object:
    """Every value in the template passes through here, so none can be endless or hold a control character."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return shown(str(value), _TEXT_LIMIT) if is_text else value


def _duration(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 100 else 1}f} s"


def _against_peers(row: BenchmarkRow) -> str:
    """The comparison with the fastest peer, which is the least flattering."""
    if not (row.ours and row.peers):
        return ""
    peer = min(row.peers, key=lambda name: row.peers[name].microseconds)
    return f"{row.peers[peer].microseconds / row.ours.microseconds:.2f}× the speed of {peer}"


def _asset(name: str) -> str:
    return (resources.files("kernlane.report") / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
