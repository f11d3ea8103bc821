"""`matrix.html`: one file that makes no request. Whatever came from a test stays text."""

import base64
import functools
import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from kernlane.config.request import Kind
from kernlane.model.matrix import Column, Matrix, count_states
from kernlane.model.results import Result, State
from kernlane.model.trends import Trend
from kernlane.report.causes import analyse
from kernlane.report.charts import charts
from kernlane.report.comparisons import comparisons
from kernlane.report.page_data import href, pack, stack_pieces
from kernlane.report.shorten import shown
from kernlane.report.summary import Summary, facts, full_text, grouped_changes
from kernlane.util.stamped_files import TEXT_STAMP
from kernlane.util.text import EXCERPT_LIMIT, one_line

_TEXT_LIMIT = 2000
_SCRIPTS = ("data", "elements", "panel", "table", "keyboard", "view")  # Joined into one module.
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

    @property
    def urgency(self) -> int:
        """Columns with bad cells come first, then those with gaps. The others keep their order."""
        if any(state.is_bad for state in self.counts):
            return 0
        return 1 if State.MISSING in self.counts or (self.column.problems and self.counts) else 2


def render_html(matrix: Matrix, summary: Summary) -> str:
    heads = sorted(map(_head, matrix.columns), key=lambda head: head.urgency)
    causes = analyse(matrix).causes
    known = dict.fromkeys(name for head in heads for name in head.facts)
    counts = sum((Counter(head.counts) for head in heads), Counter[State]())
    urgency = list(Trend)
    style, script = asset("page.css"), "\n".join(asset(f"scripts/{name}.js") for name in _SCRIPTS)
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
        causes=causes,
        ages={"new": sum(cause.new for cause in causes), "old": sum(cause.old for cause in causes)},
        changes=grouped_changes(sorted(matrix.changes, key=lambda c: (not c.is_bad, urgency.index(c.trend)))),
        charts=charts(matrix),
        comparisons=list(comparisons(matrix)),
        policy=f"default-src 'none'; style-src {content_hash(style)}; script-src {content_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'",
        style=Markup(style),
        script=Markup(script),
        cells=Markup(pack(matrix, [head.column for head in heads])),
    )


def _head(column: Column) -> _Head:
    known = facts(column)
    hardware = known.pop("ran on", "hardware not recorded" if column.results else "did not run")
    hardware = "compiled only" if column.kind is Kind.COMPILE else hardware
    return _Head(column, hardware, known, count_states(column.results.values()))


@functools.cache
def _template() -> jinja2.Template:
    return environment().from_string(asset("page.html.jinja"))


def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    made.filters |= {
        "shown": shown,
        "duration": _duration,
        "readable_times": lambda text: _UTC_TIME.sub(r"\1 \2 UTC", text),
        "thousands": "{:,}".format,
        "microseconds": lambda time: f"{time:,.{0 if time >= 100 else 1}f} µs",
        "percent_of": lambda part, whole: f"{100 * part / whole if whole else 0:.1f}%",
        "href": href,
        "stack": _stack,
        "command": _command,
    }
    return made


def _as_text(value: object) -> object:
    """Every value in the template passes through here, so none can be endless or hold a control character."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return shown(str(value), _TEXT_LIMIT) if is_text else value


def _duration(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 100 else 1}f} s"


def _stack(result: Result) -> list[Markup]:
    return list(map(escape, stack_pieces(full_text(result))))


def _command(command: str) -> Markup:
    """Part of a command is worse than none."""
    return escape(one_line(command) if len(command) <= EXCERPT_LIMIT else "")


def asset(name: str) -> str:
    return (resources.files("kernlane.report") / name).read_text(encoding="utf-8")


def content_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
