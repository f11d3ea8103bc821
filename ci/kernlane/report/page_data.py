"""The cells of `matrix.html`, packed for `page.js`, which groups and sorts them much faster than Python."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from kernlane.model.matrix import Matrix
from kernlane.model.results import CompiledKernel, Result, State
from kernlane.model.trends import Change
from kernlane.report.shorten import NAME_LIMIT, ends, shown
from kernlane.util.text import EXCERPT_LIMIT, first_line, one_line, printable

_MAX_KERNELS = 200
# Bytes of details. Past the first mark a cell keeps only its log, command and first line, past the
# second it loses that line, and past the third it has only what is in the page already.
_WHOLE, _FIRST_LINES, _FULL = 3_000_000, 4_000_000, 5_000_000
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def pack(matrix: Matrix) -> str:
    """JSON that is safe inside a script element. Each list in `cells` has one entry for each cell."""
    numbers = {test: number for number, test in enumerate(matrix.test_ids())}
    ranks = {state: state.rank for state in State}
    results = [result for column in matrix.columns for result in column.results.values()]
    columns = [index for index, column in enumerate(matrix.columns) for _ in column.results]
    tests = [numbers[result.id] for result in results]
    states = [ranks[result.state] for result in results]

    changes: dict[tuple[str, str], tuple[Change, ...]] = defaultdict(tuple)
    for change in matrix.changes:
        changes[change.where, change.subject] += (change,)
    urgency = [state * len(numbers) + test for state, test in zip(states, tests, strict=True)]
    details, detail_of = _Details(), [0] * len(results)
    for cell in sorted(range(len(results)), key=urgency.__getitem__):
        result, column = results[cell], matrix.columns[columns[cell]]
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
    stems = _as_json(_by_stem(map(shown, numbers)))
    return f'{{"stems":{stems},"cells":{_as_json(cells)},"details":[{",".join(details.table)}]}}'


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
        whole = kept = (result.message, result.output, changes, result.kernels)
        if self._bytes >= _WHOLE:
            kept = (first_line(result.message[:1000], 160) if self._bytes < _FIRST_LINES else "", "", (), ())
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
) -> str:
    too_long = sum(map(len, repro)) > EXCERPT_LIMIT  # Part of a command is worse than none.
    detail = {
        "shortened": shortened or too_long or len(kernels) > _MAX_KERNELS,
        "log": shown(log),
        "href": _href(log),
        "repro": [] if too_long else list(map(one_line, repro)),
        "message": _excerpt(message),
        "output": _excerpt(output),
        "changes": [(change.trend, shown(change.detail)) for change in changes],
        "kernels": [
            (shown(k.name), shown(k.setting), k.shared_bytes, k.registers, k.spilled_bytes)
            for k in kernels[:_MAX_KERNELS]
        ],
    }
    return _as_json({name: value for name, value in detail.items() if value})


@functools.lru_cache
def _href(log: str) -> str:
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


def _excerpt(text: str) -> str:
    # The margin lets through a text that was clipped already, with the note that says so.
    return printable(ends(text, EXCERPT_LIMIT + 100, "\n[... the rest is in matrix.json ...]\n"))


def _as_json(value: object) -> str:
    return _encode(value).replace("<", "\\u003c")
