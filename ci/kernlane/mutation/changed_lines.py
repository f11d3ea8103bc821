"""The lines of device code that have changed since an earlier run."""

import contextlib
import difflib
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path

from kernlane.config.columns import BOUNDS
from kernlane.config.request import Request
from kernlane.mutation.sites import KernelFile
from kernlane.selection.outline import Outline
from kernlane.selection.record import Record
from kernlane.selection.shelf import NoRecordError, find_record
from kernlane.util.git import git_or_nothing
from kernlane.util.text import say


def changed_lines(folder: Path, request: Request, files: Iterable[KernelFile]) -> dict[str, set[int]]:
    """By file. With no record to compare with, all of them."""
    try:
        record = _find_record(folder, request)
    except NoRecordError as error:
        say(f"every line counts as changed, since {error}")
        return {file.name: set(range(len(file.lines) + 1)) for file in files}
    return {file.name: _changed_in(file, record, request.project.root) for file in files}


def _find_record(folder: Path, request: Request) -> Record:
    """A run with the bounds check tells as well as one without."""
    project, target = request.project, request.target
    checked, plain = (project.column(target.name, target.stack, tool) for tool in (BOUNDS, None))
    with contextlib.suppress(NoRecordError):
        return find_record(folder, checked, project.root, request.selection.paths)
    return find_record(folder, plain, project.root, request.selection.paths)


def _changed_in(file: KernelFile, record: Record, root: Path) -> set[int]:
    """A record has digests, and its commit has the text. Where those disagree, a whole function counts."""
    shown = record.commit and git_or_nothing(root, "show", f"{record.commit}:./{file.name}")
    source = os.fsencode(shown or "")
    committed, old_lines = {}, []
    with contextlib.suppress(SyntaxError, ValueError):
        committed, old_lines = Outline(source).digests(), importlib.util.decode_source(source).split("\n")
    outline = Outline((root / file.name).read_bytes())
    before, now = record.definitions.get(file.name, committed), outline.digests()
    kept = difflib.SequenceMatcher(None, old_lines, file.lines, autojunk=False).get_matching_blocks()
    same = {start + offset + 1 for _, start, size in kept for offset in range(size)}
    changed: set[int] = set()
    for function in file.functions:
        name = outline.name_at(function.tree.lineno)
        if before.get(name) != now[name]:
            lines = set(range(function.tree.lineno, (function.tree.end_lineno or 0) + 1))
            changed |= lines - same if before.get(name) == committed.get(name) else lines
    return changed
