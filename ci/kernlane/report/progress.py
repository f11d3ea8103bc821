"""Progress while shards run: a bar in a terminal, and a line now and then in a log."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import rich.console
import rich.progress
from rich.text import Text

from kernlane.model.results import Result, State
from kernlane.model.signature import signature
from kernlane.report.terminal import make_console, style_of
from kernlane.util.text import counted, first_line, one_line

SECONDS_BETWEEN_LINES = 15
_LINES_FOR_A_CAUSE = 3


def progress_bar(label: str, console: rich.console.Console) -> rich.progress.Progress:
    return rich.progress.Progress(
        rich.progress.TextColumn(label),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        transient=True,
    )


class Progress:
    """`showing` names the tests to wait for, and keeps the bar up while they run.

    Any lane's thread may call `advance`. A test counts as done at its first result, however often it runs.
    """

    def __init__(self, column: str) -> None:
        self._column = column
        self._console = make_console()
        self._is_terminal = self._console.is_terminal  # Asking is slow, beside a quick test.
        self._bar = progress_bar(column, self._console)
        self._task = self._bar.add_task(column)
        self._lock = threading.Lock()
        self._waiting: set[str] = set()
        self._total = 0
        self._seen = Counter[tuple[str, ...]]()  # Bad results, by cause.
        self._last_line = time.monotonic()

    @contextlib.contextmanager
    def showing(self, tests: Sequence[str], shards: int, workers: int) -> Iterator[None]:
        self._waiting, self._total = set(tests), len(tests)
        self._bar.update(self._task, total=self._total)
        layout = f"{counted(shards, 'shard')}, on up to {counted(workers, 'worker')}"
        self._say(f"{counted(self._total, 'test')} in {layout}")
        with self._bar if self._is_terminal else contextlib.nullcontext():
            yield

    def advance(self, result: Result) -> None:
        if result.state is State.MISSING:
            return
        with self._lock:
            self._waiting.discard(result.id)
            done = self._total - len(self._waiting)
            if self._is_terminal:
                self._bar.update(self._task, completed=done)
            if result.state.is_bad:
                self._say_bad(result)
            if not self._is_terminal and time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self._say(f"{done} of {self._total} done")

    def _say_bad(self, result: Result) -> None:
        cause = signature(result).key
        self._seen[cause] += 1
        if self._seen[cause] <= _LINES_FOR_A_CAUSE:
            more = " (no more of this cause are shown)" * (self._seen[cause] == _LINES_FOR_A_CAUSE)
            line = f"{result.state}: {result.id}: {first_line(result.message)}{more}"
            self._say(line, style_of(result.state))

    def _say(self, text: str, style: str = "") -> None:
        with contextlib.suppress(OSError):  # A closed terminal must not cost the report.
            self._console.print(Text(one_line(f"{self._column}: {text}"), style), soft_wrap=True)
