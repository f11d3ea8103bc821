"""Mutants in a terminal: progress while they are tried, and then the report."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from rich.text import Text

from kernlane.contract import layout
from kernlane.model.results import State
from kernlane.mutation.findings import COUNTED, Findings, diff_of
from kernlane.mutation.mutant import Fate, Mutant, Outcome
from kernlane.report.progress import SECONDS_BETWEEN_LINES, progress_bar
from kernlane.report.summary import Cell, Table
from kernlane.report.terminal import VERDICT_STYLES, make_console, print_table
from kernlane.util.text import counted, one_line


class MutantProgress:
    """A bar in a terminal, and a line now and then in a log. Any worker's thread may call `advance`."""

    def __init__(self, target: str, total: int) -> None:
        self._target, self._total, self._done = target, total, 0
        self._console = make_console()
        self._bar = progress_bar(f"{target} mutants", self._console)
        self._task = self._bar.add_task(target, total=total)
        self._lock = threading.Lock()
        self._last_line = time.monotonic()

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        self._say(counted(self._total, "mutant"))
        with self._bar if self._console.is_terminal else contextlib.nullcontext():
            yield

    def advance(self, mutant: Mutant, outcome: Outcome) -> None:
        with self._lock:
            self._done += outcome.state in COUNTED
            self._bar.update(self._task, completed=self._done)
            if outcome.state is Fate.SURVIVED:
                self._say(f"survived: {mutant.file}:{mutant.line}: {mutant.kind}", "bold red")
            if not self._console.is_terminal and time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self._say(f"{self._done} of {self._total} mutants done")

    def _say(self, text: str, style: str = "") -> None:
        with contextlib.suppress(OSError):  # A closed terminal must not cost the report.
            self._console.print(Text(one_line(f"{self._target}: {text}"), style), soft_wrap=True)


def print_findings(findings: Findings) -> None:
    console, scope = make_console(), findings.scope

    def show(text: str, style: str = "") -> None:
        console.print(Text(one_line(text), style), soft_wrap=True)

    def section(title: str, entries: object) -> None:
        if entries:
            console.print(Text(f"\n{title}", "bold"))

    section("Survivors", survivors := findings.having(Fate.SURVIVED))
    for mutant, outcome in survivors:
        show(f"- {mutant.file}:{mutant.line}: {mutant.kind} in {mutant.function}", "bold")
        for line in diff_of(mutant):
            show(f"  | {line}", "red" if line.startswith("-") else "green")
        show(f"  | {counted(outcome.tests_run, 'test')} reached it, and none failed")
        show(f"  | {scope.replay(mutant)}")
    section("Caught", replayed := findings.having(Fate.CAUGHT) if scope.only else [])
    for mutant, outcome in replayed:
        show(f"- {mutant.id}, by {outcome.test}: {outcome.reason}")
    section("Unreached", unreached := findings.unreached())
    for file, lines, reason in unreached:
        show(f"- {file}: {lines}: {reason}")
    if tallies := findings.by_kernel():
        files: dict[str, list[list[Cell]]] = {}
        for (file, function), tally in tallies.items():
            score = Cell(tally.percent, State.FAILED if tally[Fate.SURVIVED] else None)
            names = [Cell("" if file in files else file), Cell(function)]
            files.setdefault(file, []).append([*names, *(Cell(str(tally[f] or "")) for f in COUNTED), score])
        print_table(Table(["file", "kernel", *COUNTED, "score"], list(files.values())))
    for note in filter(None, [*findings.notes, findings.problem]):
        show(note, "yellow")
    page = os.path.relpath(scope.folder / layout.MUTANTS_HTML)
    show(f"{findings.verdict}: {findings.totals} ({page})", VERDICT_STYLES[findings.verdict])
