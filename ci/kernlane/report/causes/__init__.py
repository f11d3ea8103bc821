"""Bad results, grouped by what caused them. All pure."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernlane.model.matrix import Column, Matrix
from kernlane.model.results import Result
from kernlane.model.signature import Signature, signature
from kernlane.model.trends import Onset
from kernlane.report.causes.parameters import ParameterIndex, function_of, size
from kernlane.report.causes.patterns import PatternFinder

# A list of numbers is one word, so that shapes of different ranks line up.
_WORD = r"(?:[\w/+-]|[.,](?=\w)|(?<=\d), (?=-?\d))+"
_WORDS, _WORDS_AND_MARKS = re.compile(f"({_WORD})"), re.compile(f"{_WORD}|.")
_FUNCTIONS_NAMED = 3
_REPRO = "kernlane repro "


class BadCell(NamedTuple):
    column: Column
    result: Result
    signature: Signature

    @property
    def onset(self) -> Onset | None:
        return self.column.onset(self.result.id)


@dataclass(frozen=True)
class Cause:
    summary: str
    cells: Sequence[BadCell]  # The smallest case first.
    columns: tuple[str, ...]
    pattern: str  # Within those columns.
    passes_elsewhere: bool  # Some of its tests pass in another column.
    new: int  # Cells. Where a column has no history, they are neither new nor old.
    old: int
    witness: BadCell | None  # The case that best tells when it began.

    @property
    def example(self) -> BadCell:
        return self.cells[0]

    @functools.cached_property
    def tests(self) -> list[str]:
        return sorted({cell.result.id: None for cell in self.cells})

    @property
    def age(self) -> str:
        return age_of(self.new, self.old)

    @functools.cached_property
    def tally(self) -> str:
        states = {cell.result.state for cell in self.cells}
        return f"{len(self.cells):,} {states.pop() if len(states) == 1 else 'bad'}"

    @property
    def scope(self) -> str:
        """The pattern with the cards, such as `head_dim in (128, 256), b200 only`."""
        cards = ", ".join(self.columns)
        if "; " in self.pattern:  # It has a rule for each card.
            return self.pattern
        cards = f"{cards} only" if self.passes_elsewhere else f"on {cards}"
        return f"{self.pattern}, {cards}" if self.pattern else cards

    @functools.cached_property
    def subject(self) -> str:
        functions = list(dict.fromkeys(function_of(cell.result.id) for cell in self.cells))
        more = f" and {len(functions) - _FUNCTIONS_NAMED:,} more" * (len(functions) > _FUNCTIONS_NAMED)
        return ", ".join(functions[:_FUNCTIONS_NAMED]) + more

    @property
    def since(self) -> str:
        if not (self.witness and (onset := self.witness.onset)):
            return ""
        other = "before that it failed for another cause" + ", which bisect may find" * bool(self.bisect)
        parts = [
            "" if onset.is_new else f"first bad run {onset.first_bad.time}",
            f"last passed {onset.last_good}" if onset.last_good else "no pass is on record",
            onset.blame,
            other if onset.had_other_cause else "",
        ]
        return "; ".join(filter(None, parts))

    @property
    def bisect(self) -> str:
        if not (self.witness and (good := _good_commit(self.witness))):
            return ""
        return f"kernlane bisect {self.witness.result.repro.removeprefix(_REPRO)} --good {good[:12]}"

    def as_json(self) -> dict[str, Any]:
        example = self.example
        further = {"place": example.signature.place, "new": self.new, "old": self.old, "bisect": self.bisect}
        return {
            "summary": self.summary,
            "count": len(self.cells),
            "columns": self.columns,
            "pattern": self.pattern,
            "example": {
                "test": example.result.id,
                "column": example.column.name,
                "repro": example.result.repro,
            },
            **{key: value for key, value in further.items() if value},
            "tests": self.tests,
        }


def age_of(new: int, old: int) -> str:
    if new and old:
        return f"{new:,} new, {old:,} old"
    return "new" if new else "old" if old else ""


class Analysis(NamedTuple):
    causes: list[Cause]  # New ones first, then the worst, then the largest.
    parameters: ParameterIndex


@functools.lru_cache(maxsize=1)  # Every report of a matrix asks for it.
def analyse(matrix: Matrix) -> Analysis:
    groups: dict[tuple[str, ...], list[BadCell]] = defaultdict(list)
    unplanned: dict[str, dict[str, str]] = defaultdict(dict)
    for column in matrix.columns:
        for result in column.results.values():
            if result.state.is_bad:
                cell = BadCell(column, result, signature(result))
                groups[cell.signature.key].append(cell)
                if result.id not in column.parameters:
                    unplanned[function_of(result.id)][result.id] = result.message
    parameters = ParameterIndex(matrix, unplanned)
    patterns = PatternFinder(matrix, parameters)
    causes = [_cause(cells, matrix, parameters, patterns) for cells in sorted(groups.values(), key=len)[::-1]]
    causes.sort(key=lambda c: (not c.new, c.example.result.state.rank, -len(c.cells), c.example.result.id))
    return Analysis(_told_apart(causes), parameters)


def _told_apart(causes: list[Cause]) -> list[Cause]:
    """Where two would read alike, each says what sets it apart."""
    counts = Counter((cause.summary, cause.example.signature.place) for cause in causes)
    return [
        replace(
            cause, summary=f"{cause.summary} ({_common_words([c.signature.detail for c in cause.cells])})"
        )
        if cause.example.signature.detail and counts[cause.summary, cause.example.signature.place] > 1
        else cause
        for cause in causes
    ]


def _cause(cells: list[BadCell], matrix: Matrix, index: ParameterIndex, patterns: PatternFinder) -> Cause:
    known = {cell.result.id: index.of(cell.result.id) for cell in cells}
    sizes = {test: size(parameters.values()) for test, parameters in known.items()}
    columns: dict[str, list[str]] = defaultdict(list)
    for cell in cells:
        columns[cell.column.name].append(cell.result.id)
    others = [column.results for column in matrix.columns if column.name not in columns]
    cells.sort(key=lambda cell: (not cell.result.repro, sizes[cell.result.id], cell.result.id))
    dated = [(cell, onset) for cell in cells if (onset := cell.onset)]
    new = sum(onset.is_new for _, onset in dated)
    # A cause that is old in any case did not begin with its new ones.
    best = min(dated, key=lambda d: (d[1].is_new, not _good_commit(d[0]), d[1].had_other_cause), default=None)
    return Cause(
        summary=_common_words({cell.signature.headline: None for cell in cells}),
        cells=cells,
        columns=tuple(columns),
        pattern=patterns.find(columns, known),
        passes_elsewhere=any(
            test in other and other[test].state.is_pass for other in others for test in known
        ),
        new=new,
        old=len(dated) - new,
        witness=best and best[0],
    )


def _good_commit(cell: BadCell) -> str:
    """Where a bisect of the case can start, if it has anything to find."""
    onset = cell.onset
    if not (onset and onset.last_good and cell.result.repro.startswith(_REPRO) and onset.first_bad.commit):
        return ""
    return "" if onset.last_good.revision == onset.first_bad.revision else onset.last_good.commit


def _common_words(lines: Collection[str]) -> str:
    """The line that they all share, with `…` where they differ."""
    first, *others = map(_WORDS.split, lines)
    if all(len(other) == len(first) for other in others):
        places = zip(first, *others, strict=True)
        return re.sub("…( ?…)+", "…", "".join(words[0] if len(set(words)) == 1 else "…" for words in places))
    first, *others = map(_WORDS_AND_MARKS.findall, lines)
    return "".join([*_shared_start(first, others), "…", *reversed(_shared_end(first, others))])


def _shared_start(first: list[str], others: list[list[str]]) -> list[str]:
    columns = zip(first, *others, strict=False)
    return [words[0] for words in itertools.takewhile(lambda words: len(set(words)) == 1, columns)]


def _shared_end(first: list[str], others: list[list[str]]) -> list[str]:
    start = len(_shared_start(first, others))
    return _shared_start(first[start:][::-1], [other[start:][::-1] for other in others])
