"""What a matrix puts on a run's page and beside a pull request's lines. All pure."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernlane.model.matrix import Matrix
from kernlane.model.results import Result, State, file_of
from kernlane.model.stacks import without_harness
from kernlane.report.causes import Cause, analyse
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
    others = list(_beyond_tests(matrix))
    causes = _within_limit(list(map(_of_cause, analyse(matrix).causes)), _MAX_OF_A_LEVEL - len(others))
    return causes + others + _within_limit(list(_of_flaky_tests(matrix)), _MAX_OF_A_LEVEL)


def _of_cause(cause: Cause) -> Annotation:
    result = cause.example.result
    age = f"{cause.age.upper()}: " if cause.age else ""
    title = f"{age}{cause.tally} on {', '.join(cause.columns)}: {cause.summary[:200]}"
    head = clip("\n".join(filter(None, [f"{cause.subject}: {cause.scope}", cause.since, result.id])), 600)
    commands = "\n".join(filter(None, [result.repro, cause.bisect]))
    why = clip(_why(result), max(_MAX_MESSAGE - len(head) - len(commands), 200))
    return Annotation("error", title, "\n\n".join(filter(None, [head, why, commands])), _place(result))


def _why(result: Result) -> str:
    """A script or a crash has no traceback in its message, so only its output says why."""
    text = result.message if "\n" in result.message else f"{result.message}\n\n{result.output}"
    return without_harness(text).strip()


def _beyond_tests(matrix: Matrix) -> Iterator[Annotation]:
    missing = {c.name: sum(r.state is State.MISSING for r in c.results.values()) for c in matrix.columns}
    gaps = [*matrix.all_problems(), *(f"{name}: {count} missing" for name, count in missing.items() if count)]
    wrong = [f"{b.gpu}: {row.name}: {row.error}" for b in matrix.benchmarks for row in b.rows if row.error]
    changes = [f"{c.where}: {c.subject}: {c.trend}: {c.detail}" for c in matrix.changes if c.is_bad]
    for title, lines in {"Incomplete": gaps, "Wrong benchmark result": wrong, "Regression": changes}.items():
        if lines:
            yield Annotation("error", title, clip("\n".join(lines), _MAX_MESSAGE))


def _of_flaky_tests(matrix: Matrix) -> Iterator[Annotation]:
    """One for each test, however many columns it is in, and each file before any again."""
    cells: dict[str, dict[str, Result]] = defaultdict(dict)
    for column in matrix.columns:
        for result in column.results.values():
            if result.state is State.FLAKY:
                cells[result.id][column.name] = result
    files: dict[str, list[str]] = defaultdict(list)
    for test in cells:
        files[file_of(test)].append(test)
    for _, test in sorted(turn for tests in files.values() for turn in enumerate(tests)):
        first, where = next(iter(cells[test].values())), f"flaky on {', '.join(cells[test])}"
        message = clip(_why(first), _MAX_MESSAGE) or where
        yield Annotation("warning", f"{test[:200]}: {where}", message, _place(first))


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


def _within_limit(annotations: list[Annotation], limit: int) -> list[Annotation]:
    if len(annotations) <= limit:
        return annotations
    shown, rest = annotations[: limit - 1], annotations[limit - 1 :]
    titles = clip("\n".join(annotation.title for annotation in rest), _MAX_MESSAGE)
    return [*shown, Annotation(rest[0].level, f"And {len(rest)} more, in the report", titles)]
