"""What a matrix puts on a run's page and beside a pull request's lines. All pure."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kernlane.model.matrix import Matrix
from kernlane.model.results import Result, State, file_of
from kernlane.util.text import clip

# The runner keeps ten of a level from each step, and adds an error of its own when the step fails.
_MAX_OF_A_LEVEL = 9
_MAX_MESSAGE = 3000  # It cuts a message at 4,096 characters, and the repro command comes last.


@dataclass(frozen=True)
class Annotation:
    level: str
    title: str
    message: str
    place: dict[str, str] = field(default_factory=dict)  # File and line, as far as they are known.


def annotate(matrix: Matrix) -> list[Annotation]:
    errors = [*_beyond_tests(matrix), *_of_tests(matrix, "error", lambda state: state.is_bad)]
    warnings = list(_of_tests(matrix, "warning", lambda state: state is State.FLAKY))
    return _within_limit(errors) + _within_limit(warnings)


def _beyond_tests(matrix: Matrix) -> Iterator[Annotation]:
    missing = {c.name: sum(r.state is State.MISSING for r in c.results.values()) for c in matrix.columns}
    gaps = [*matrix.all_problems(), *(f"{name}: {count} missing" for name, count in missing.items() if count)]
    wrong = [f"{b.gpu}: {row.name}: {row.error}" for b in matrix.benchmarks for row in b.rows if row.error]
    changes = [f"{c.where}: {c.subject}: {c.trend}: {c.detail}" for c in matrix.changes if c.is_bad]
    for title, lines in {"Incomplete": gaps, "Wrong benchmark result": wrong, "Regression": changes}.items():
        if lines:
            yield Annotation("error", title, clip("\n".join(lines), _MAX_MESSAGE))


def _of_tests(matrix: Matrix, level: str, wanted: Callable[[State], bool]) -> Iterator[Annotation]:
    """One for each test, however many columns it is in. Worst first, and each file before any again."""
    cells: dict[str, dict[str, Result]] = defaultdict(dict)
    for column in matrix.columns:
        for result in column.results.values():
            if wanted(result.state):
                cells[result.id][column.name] = result
    ranks = {test: min(result.state.rank for result in row.values()) for test, row in cells.items()}
    files: dict[str, list[str]] = defaultdict(list)
    for test in sorted(cells, key=ranks.__getitem__):
        files[file_of(test)].append(test)
    turns = ((turn, ranks[test], test) for tests in files.values() for turn, test in enumerate(tests))
    for *_, test in sorted(turns):
        worst = min(cells[test].values(), key=lambda result: result.state.rank)
        states = ", ".join(f"{result.state} on {column}" for column, result in cells[test].items())
        # A script or a crash has no traceback in its message, so only its output says why.
        why = worst.message if "\n" in worst.message else f"{worst.message}\n\n{worst.output}".strip()
        message = "\n\n".join(filter(None, [clip(why, _MAX_MESSAGE), worst.repro]))
        yield Annotation(level, f"{test[:200]}: {states}", message or states, _place(worst))


def _place(result: Result) -> dict[str, str]:
    """The innermost line of the test's own file, in pytest's traceback, Python's, or a dumped stack."""
    file = file_of(result.id)
    if file.startswith("("):  # The fault of no one test.
        return {}
    name = re.escape(file)
    for text in (result.message, result.output):
        frames = re.findall(rf'^{name}:(\d+): |^ *File "(?:.*/)?{name}", line (\d+)', text, re.MULTILINE)
        if frames:
            return {"file": file, "line": "".join(frames[0 if "most recent call first" in text else -1])}
    return {"file": file}


def _within_limit(annotations: list[Annotation]) -> list[Annotation]:
    if len(annotations) <= _MAX_OF_A_LEVEL:
        return annotations
    shown, rest = annotations[: _MAX_OF_A_LEVEL - 1], annotations[_MAX_OF_A_LEVEL - 1 :]
    titles = clip("\n".join(annotation.title for annotation in rest), _MAX_MESSAGE)
    return [*shown, Annotation(rest[0].level, f"And {len(rest)} more, in the report", titles)]
