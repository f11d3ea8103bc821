"""`matrix.md`. Whatever came from a test stays text, and the whole fits a job summary on GitHub."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from kernlane.report.shorten import shown
from kernlane.report.summary import Cell, Entry, Section, Summary, Table
from kernlane.util.stamped_files import TEXT_STAMP
from kernlane.util.text import clip, counted, one_line, printable

# GitHub drops a summary over 1 MiB. These bytes add up to less, with room for the verdict and the last note.
_CAUSE_BYTES, _PROBLEM_BYTES, _TABLE_BYTES, _SECTION_BYTES = 400_000, 100_000, 350_000, 150_000
_MAX_COLUMNS = 100
_CELL_LIMIT, _TEXT_LIMIT, _CODE_LIMIT = 300, 2000, 4000
# An underscore inside a word means nothing to Markdown, and test names are full of them.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LIST_MARKER = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+]))")


class _Room:
    """Takes whole pieces while they fit, so the Markdown stays valid, and counts the others."""

    def __init__(self, size: int, left_out: Counter[str]) -> None:
        self.size = size
        self.left_out = left_out

    def take(self, noun: str, pieces: Iterable[str], head: str = "") -> list[str]:
        """The pieces that fit. The head goes before the first of them."""
        taken: list[str] = []
        for piece in pieces:
            text = piece if taken else head + piece
            if (size := len(text.encode()) + len("\n\n")) <= self.size:
                self.size -= size
                taken.append(text)
            else:
                self.left_out[noun] += 1
        return taken


def render_markdown(summary: Summary) -> str:
    left_out = Counter[str]()
    problems, tables, sections = (_Room(n, left_out) for n in (_PROBLEM_BYTES, _TABLE_BYTES, _SECTION_BYTES))
    blocks = [f"<!-- {TEXT_STAMP} -->", f"## {summary.verdict.capitalize()}: {_text(summary.totals)}"]
    blocks += problems.take("problem", (f"**{_text(problem.strip())}**" for problem in summary.problems))
    blocks.append(_causes(summary.causes, _Room(_CAUSE_BYTES, left_out)))
    blocks += [_table(table, tables) for table in summary.tables]
    # A page is read from the top, a terminal from the bottom.
    blocks += [_section(section, sections) for section in reversed(summary.sections)]
    if counts := ", ".join(counted(count, noun) for noun, count in left_out.items() if count):
        blocks.insert(2, f"Left out to fit a job summary: {counts}. matrix.json has them all.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(table: Table, room: _Room) -> str:
    header = [_text(name, _CELL_LIMIT) for name in table.header[: _MAX_COLUMNS + 1]]
    room.left_out["table column"] += len(table.header) - len(header)
    rows = (_row(map(_cell, row[: len(header)])) for group in table.groups for row in group)
    return "\n".join(room.take("table row", rows, head=f"{_row(header)}\n{_row(['---'] * len(header))}\n"))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(cell: Cell) -> str:
    text = _text(cell.text, _CELL_LIMIT)
    return f"**{text}**" if cell.state and cell.state.is_bad else text


def _causes(causes: Section, room: _Room) -> str:
    """Every cause gets one line before any gets its example."""
    head = f"### {causes.title}\n\n"
    pieces = room.take("cause", (_entry(cause.in_one_line()) for cause in causes.entries), head)
    if len(pieces) < len(causes.entries):
        return "\n".join(pieces)
    for is_whole in (False, True):
        for number, cause in enumerate(causes.entries):
            longer = head * (number == 0) + _entry(cause if is_whole else replace(cause, detail=""))
            if (growth := len(longer.encode()) - len(pieces[number].encode())) <= room.size:
                pieces[number], room.size = longer, room.size - growth
            elif is_whole:
                room.left_out["example"] += 1
    room.left_out["long command"] += sum(len(c) > _CODE_LIMIT for e in causes.entries for c in e.commands)
    return "\n".join(pieces)


def _section(section: Section, room: _Room) -> str:
    head = f"### {_text(section.title)}\n\n"
    return "\n".join(room.take("list item", map(_entry, section.entries), head))


def _entry(entry: Entry) -> str:
    lines = [f"- {_item(entry.title)}", *(f"  - {_item(remark)}" for remark in entry.remarks)]
    if entry.log:
        lines[-1] += f" (log: {_text(entry.log)})"
    if entry.detail:
        lines += _fenced(printable(clip(entry.detail, _CODE_LIMIT)), "text")
    for command in entry.commands:
        if len(command) <= _CODE_LIMIT:  # Part of a command is worse than none.
            lines += _fenced(one_line(command), "sh")
    return "\n".join(lines)


def _item(text: str) -> str:
    return _LIST_MARKER.sub(r"\1\\", _text(text).lstrip())


def _fenced(text: str, language: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [f"  {line}" for line in (f"{fence}{language}", *text.split("\n"), fence)]


def _text(text: str, limit: int = _TEXT_LIMIT) -> str:
    return _SPECIAL.sub(r"\\\g<0>", shown(text, limit))
