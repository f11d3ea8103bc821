"""Find the record to compare with, in a run folder or a history, and add records to a history.

history/dependencies/h100/20270105T020000-COMMIT.json.gz
"""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kernlane.model.matrix import Column
from kernlane.selection.record import Record, read_run
from kernlane.util.errors import KernlaneError
from kernlane.util.git import find_commit, git_or_nothing, is_shallow
from kernlane.util.stamped_files import COMPRESSED, DamagedFileError, is_ours, read_record, write_record

_SHELF = "dependencies"
_KEPT = 30  # For each column. A branch that is older than these has changed in most things anyway.
_NO_COMMIT = "none"


class NoRecordError(Exception):
    """The message says why there is none."""


def find_record(folder: Path, column: str, root: Path, suite: Sequence[str]) -> Record:
    """Of the nearest ancestor that ran the same suite, or else of the nearest."""
    try:
        if not (paths := _nearest_first(_shelf(folder, column), root)):
            return _from_run(folder, column)
        return next((r for r in _read(paths) if r.suite == tuple(suite)), None) or read_record(
            paths[0], Record
        )
    except (KernlaneError, OSError) as error:
        raise NoRecordError(f"the earlier run cannot be used: {error}") from None


def _from_run(folder: Path, column: str) -> Record:
    if record := read_run([folder], column):
        return record
    if _newest_first(_shelf(folder, column)):
        raise NoRecordError(f"no run of {column} in {folder} is of an ancestor of this commit")
    if not folder.exists():
        raise NoRecordError(f"{folder} does not exist")
    raise NoRecordError(f"{folder} has no record of what the tests of {column} depend on")


def shelve(history: Path, runs: Sequence[Path], columns: Iterable[Column], keep: int | None) -> None:
    """Add the record of each column that ran whole. `runs` are the folders that hold their shards."""
    for column in columns:
        if not column.manifests or column.problems or column.unaffected:
            continue
        with contextlib.suppress(DamagedFileError):  # Pull requests then use an older one.
            if record := read_run(runs, column.name):
                shelf, time = _shelf(history, column.name), re.sub(r"[^\dT]", "", record.started[:19])
                write_record(shelf / f"{time}-{record.commit or _NO_COMMIT}{COMPRESSED}", record, indent=None)
                _remove(_newest_first(shelf)[min(keep or _KEPT, _KEPT) :])


def freeze_records(history: Path, out: Path, columns: Iterable[str], root: Path) -> None:
    """Make `out` a history with one record for each column, so that all its shards choose alike."""
    for column in columns if history.resolve() != out.resolve() else ():
        _remove(_newest_first(shelf := _shelf(out, column)))
        for path in _nearest_first(_shelf(history, column), root)[:1]:
            shelf.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, shelf / path.name)


def _nearest_first(shelf: Path, root: Path) -> list[Path]:
    """Without the commits to tell by, the newest. Files are compared by content, so any run is safe."""
    paths = _newest_first(shelf)
    if not paths or not find_commit(root, "HEAD") or is_shallow(root):
        return paths
    commits = git_or_nothing(root, "rev-list", "--date-order", "HEAD").split()
    places = {commit: place for place, commit in enumerate(commits)}
    return sorted((path for path in paths if _commit(path) in places), key=lambda path: places[_commit(path)])


def _read(paths: Iterable[Path]) -> Iterator[Record]:
    for path in paths:
        with contextlib.suppress(DamagedFileError):
            yield read_record(path, Record)


def _shelf(history: Path, column: str) -> Path:
    return history / _SHELF / column


def _newest_first(shelf: Path) -> list[Path]:
    return sorted(shelf.glob(f"[0-9]*-*{COMPRESSED}"), reverse=True)


def _commit(path: Path) -> str:
    return path.name.removesuffix(COMPRESSED).partition("-")[2]


def _remove(paths: Iterable[Path]) -> None:
    for path in filter(is_ours, paths):
        path.unlink(missing_ok=True)
