"""The cells of `matrix.html`, packed for `scripts/`, which group and sort them much faster than Python."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from kernlane.model.matrix import Column, Matrix
from kernlane.model.results import CompiledKernel, Result, State
from kernlane.model.stacks import split_harness
from kernlane.model.trends import Change
from kernlane.report.causes import Cause, analyse
from kernlane.report.causes.parameters import ParameterIndex
from kernlane.report.shorten import NAME_LIMIT, ends, shown
from kernlane.util.text import EXCERPT_LIMIT, first_line, one_line, printable

_MAX_KERNELS = 200
# Bytes of details. Past the first mark a cell keeps only its log, command and first line, past the
# second it loses that line, and past the third it has only what is in the page already.
_WHOLE, _FIRST_LINES, _FULL = 3_000_000, 4_000_000, 5_000_000
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def pack(matrix: Matrix, shown_columns: Sequence[Column]) -> str:
    """JSON that is safe inside a script element. Each list in `cells` has one entry for each cell."""
    numbers = {test: number for number, test in enumerate(matrix.test_ids())}
    ranks = {state: state.rank for state in State}
    results = [result for column in shown_columns for result in column.results.values()]
    columns = [index for index, column in enumerate(shown_columns) for _ in column.results]
    tests = [numbers[result.id] for result in results]
    states = [ranks[result.state] for result in results]

    changes: dict[tuple[str, str], tuple[Change, ...]] = defaultdict(tuple)
    for change in matrix.changes:
        changes[change.where, change.subject] += (change,)
    urgency = [state * len(numbers) + test for state, test in zip(states, tests, strict=True)]
    details, detail_of = _Details(), [0] * len(results)
    for cell in sorted(range(len(results)), key=urgency.__getitem__):
        result, column = results[cell], shown_columns[columns[cell]]
        detail_of[cell] = details.number(result, changes.get((column.name, result.id), ()))

    cells = {
        "test": tests,
        "column": columns,
        "state": states,
        "detail": detail_of,
        "milliseconds": [_thousandths(result.seconds) for result in results],
        "permille": [_thousandths(result.tolerance_used) for result in results],
        "bytes": [result.peak_gpu_bytes or 0 for result in results],
    }
    causes, parameters = analyse(matrix)
    strips = _numbering()
    data = {
        "stems": _by_stem(map(shown, numbers)),
        "cells": cells | _causes(causes, shown_columns) | {"strip": _strips(shown_columns, strips)},
        "strips": list(strips),
        "runs": [[shown(str(run)) for run in c.past.runs] if c.past else [] for c in shown_columns],
        "parameters": _parameters(parameters, numbers),
    }
    return f'{_as_json(data).removesuffix("}")},"details":[{",".join(details.table)}]}}'


def _numbering() -> dict[str, int]:
    """Gives each new text the next number."""
    return defaultdict(itertools.count().__next__)


def _causes(causes: Sequence[Cause], columns: Sequence[Column]) -> dict[str, list[int]]:
    """Each cell's cause, counted from 1, and its age: 1 if new and 2 if old. For none, both are 0."""
    numbers = {column.name: dict.fromkeys(column.results, 0) for column in columns}
    ages = {name: dict(cells) for name, cells in numbers.items()}
    for number, cause in enumerate(causes, 1):
        for cell in cause.cells:
            numbers[cell.column.name][cell.result.id] = number
            if onset := cell.onset:
                ages[cell.column.name][cell.result.id] = 1 if onset.is_new else 2
    return {
        key: [value for cells in table.values() for value in cells.values()]
        for key, table in {"cause": numbers, "age": ages}.items()
    }


def _strips(columns: Sequence[Column], numbers: dict[str, int]) -> list[int]:
    """A strip has a character for each recent run: its state's rank, or a space."""
    if not any(column.past for column in columns):
        return []
    marks = {None: " "} | {state: str(state.rank) for state in State}
    strips: list[str] = []
    for column in columns:
        runs = column.past.states if column.past else ()
        rows = zip(*(map(marks.__getitem__, map(run.get, column.results)) for run in runs), strict=True)
        strips += map("".join, rows) if runs else [""] * len(column.results)
    return list(map(numbers.__getitem__, strips))


def _parameters(index: ParameterIndex, tests: Iterable[str]) -> dict[str, object]:
    """A planned test's are numbers into `pairs`. The script reads any other's from its id, with `names`."""
    pairs, planned = _numbering(), index.planned
    number = pairs.__getitem__
    of_tests = (
        [[*map(number, planned[t].split("\n"))] if t in planned else 0 for t in tests] if planned else []
    )
    names = {shown(function): list(map(shown, names)) for function, names in index.names.items() if names}
    return {"tests": of_tests, "pairs": list(map(shown, pairs)), "names": list(names.items())}


def _by_stem(ids: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Ids would be most of a large page, and the cases of one function differ only in their brackets."""
    runs = itertools.groupby(ids, lambda test: test[: test.find("[") + 1])
    return [(stem, [test.removeprefix(stem) for test in run]) for stem, run in runs]


class _Details:
    """What cells open to, each distinct one once, within a budget that the first to ask get most of."""

    def __init__(self) -> None:
        self.table = [_as_json({"shortened": True})]
        self._numbers: dict[tuple[object, ...], int] = {}
        self._bytes = 0

    def number(self, result: Result, changes: tuple[Change, ...]) -> int:
        whole = kept = (result.message, result.output, changes, result.kernels, result.reason)
        if self._bytes >= _WHOLE:
            kept = (
                first_line(result.message[:1000], 160) if self._bytes < _FIRST_LINES else "",
                "",
                (),
                (),
                "",
            )
        key = (kept != whole, result.log, _around_id(result) if result.repro else (), *kept)
        if (number := self._numbers.get(key)) is not None:
            return number
        if self._bytes >= _FULL:
            return 0
        self._numbers[key] = len(self.table)
        self.table.append(_detail(*key))
        self._bytes += len(self.table[-1].encode())
        return self._numbers[key]


def _around_id(result: Result) -> tuple[str, ...]:
    """Without the test's id, one command serves a whole run. The script can put back an id that is whole."""
    return tuple(result.repro.split(result.id, 1)) if 0 < len(result.id) <= NAME_LIMIT else (result.repro,)


def _detail(
    shortened: bool,
    log: str,
    repro: Sequence[str],
    message: str,
    output: str,
    changes: Sequence[Change],
    kernels: Sequence[CompiledKernel],
    reason: str,
) -> str:
    too_long = sum(map(len, repro)) > EXCERPT_LIMIT  # Part of a command is worse than none.
    detail = {
        "shortened": shortened or too_long or len(kernels) > _MAX_KERNELS,
        "log": shown(log),
        "href": href(log),
        "repro": [] if too_long else list(map(one_line, repro)),
        "message": stack_pieces(message),
        "output": stack_pieces(output),
        "changes": [(change.trend, shown(change.detail)) for change in changes],
        "reason": shown(reason),
        "kernels": [
            (shown(k.name), shown(k.setting), k.shared_bytes, k.registers, k.spilled_bytes)
            for k in kernels[:_MAX_KERNELS]
        ],
    }
    return _as_json({name: value for name, value in detail.items() if value})


@functools.lru_cache
def href(log: str) -> str:
    """Quoted and behind `./`, no path can name a scheme or a host."""
    if not log or log.startswith("/") or len(log) > EXCERPT_LIMIT:
        return ""
    try:
        return f"./{quote(log, errors='surrogateescape')}"
    except UnicodeEncodeError:  # No file has such a name.
        return ""


def _thousandths(number: float | None) -> int | str | None:
    """JSON has no infinity, so that goes as text."""
    if number is None:
        return None
    return round(number * 1000) if abs(number) < 1e12 else f"{number:.3g}"


def stack_pieces(text: str) -> list[str]:
    """Every second piece is the harness's frames, which the page folds away."""
    # The margin lets through a text that was clipped already, with the note that says so.
    kept = ends(text, EXCERPT_LIMIT + 100, "\n[... the rest is in matrix.json ...]\n")
    return split_harness(printable(kept)) if kept else []


def _as_json(value: object) -> str:
    return _encode(value).replace("<", "\\u003c")
