"""The report in a terminal. Whatever came from a test stays text."""

import contextlib
import os
from pathlib import Path

import rich.box
import rich.console
import rich.table
from rich.text import Text

from kernlane.contract import layout
from kernlane.model.matrix import Verdict
from kernlane.model.results import State
from kernlane.report.summary import Entry, Summary, Table
from kernlane.util.text import one_line, printable

_DETAIL_LINES = 24
_WHOLE_CAUSES = 10
_SCREENFUL = 45  # lines
VERDICT_STYLES = {Verdict.GREEN: "bold green", Verdict.RED: "bold red", Verdict.INCOMPLETE: "bold yellow"}


class _Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """rich would exit, but a reader that went away, as `head` does, should not end the run."""
        with contextlib.suppress(SystemExit):
            super().on_broken_pipe()


def make_console() -> rich.console.Console:
    console = _Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 200  # A log file has no edge to wrap at.
    return console


def style_of(state: State | None) -> str:
    if state is None:
        return ""
    return "bold red" if state.is_bad else {State.PASSED: "green", State.SKIPPED: "dim"}.get(state, "yellow")


def print_summary(summary: Summary, folder: Path) -> None:
    """The causes lead. After a long report they come again in short, where the reader's eye is."""
    console, causes = make_console(), summary.causes.entries
    if causes:
        console.print(Text(f"\n{summary.causes.title}", "bold"))
    for number, cause in enumerate(causes):
        console.print(
            _entry(cause if number < _WHOLE_CAUSES else cause.in_one_line(), folder), soft_wrap=True
        )
    for section in summary.sections:
        console.print(Text(f"\n{section.title}", "bold"))
        for entry in section.entries:
            console.print(_entry(entry, folder), soft_wrap=True)
    for table in summary.tables:
        print_table(table)
    rows = sum(len(group) for table in summary.tables for group in table.groups)
    if rows + sum(len(section.entries) for section in summary.sections) + 10 * len(causes) > _SCREENFUL:
        for cause in causes[:_WHOLE_CAUSES]:
            console.print(_title(cause), soft_wrap=True)
    for problem in summary.problems:
        console.print(Text(one_line(problem), "yellow"), soft_wrap=True)
    verdict = Text(f"{summary.verdict}: {summary.totals}", VERDICT_STYLES[summary.verdict])
    console.print(
        verdict, Text(one_line(f"({os.path.relpath(folder / layout.MATRIX_HTML)})")), soft_wrap=True
    )


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.ROUNDED)
    for name in table.header:
        grid.add_column(Text(one_line(name)), overflow="fold")
    for group in table.groups:
        for row in group:
            grid.add_row(*(Text(one_line(cell.text), style_of(cell.state)) for cell in row))
        grid.add_section()
    make_console().print(grid)


def _entry(entry: Entry, folder: Path) -> Text:
    lines = [line[:300] for line in printable(entry.detail).splitlines()]
    if len(lines) > _DETAIL_LINES:
        lines[_DETAIL_LINES // 2 : -_DETAIL_LINES // 2] = ["..."]
    log = [f"log: {os.path.relpath(folder / entry.log)}"] if entry.log else []
    lines = [*map(one_line, entry.remarks), *lines, *map(one_line, [*log, *entry.commands])]
    # The bar also keeps a test's output from beginning a line, where a CI runner looks for commands.
    return Text.assemble(_title(entry), *(f"\n  | {line}".rstrip() for line in lines))


def _title(entry: Entry) -> Text:
    return Text(f"- {one_line(entry.title)}", "bold" if entry.remarks else "")
