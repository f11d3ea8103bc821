"""The history folder. Each entry is a file of its own, written in one step, so writers need no lock.

history/tests/h100/20270105T020000-0001374-1f0c9e7ab2d45c60.json.gz
history/benchmarks/nvidia-h100-80gb-hbm3/...

The first release wrote the same records uncompressed, as `.json`.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from kernlane.history.entries import BenchmarkEntry, ColumnEntry, Entry, digest
from kernlane.util.stamped_files import COMPRESSED, DamagedFileError, is_ours, read_record, write_record

E = TypeVar("E", bound=Entry)

# For times to plan by, the last run may have been a partial one.
_RUNS_FOR_COSTS = 3
_SHELVES: dict[type[Entry], str] = {ColumnEntry: "tests", BenchmarkEntry: "benchmarks"}


class Store:
    """Reads entries as they are asked for. It skips a damaged one, and notes that in `complaints`."""

    def __init__(self, folder: Path) -> None:
        self.complaints: list[str] = []
        self._folder = folder

    def add(self, entry: Entry) -> None:
        if not (path := self._path(entry)).exists():
            write_record(path, entry, indent=None)

    def prune(self, entry: Entry, keep: int) -> None:
        """Delete all but the newest entries of that name."""
        for path in _newest_first(self._path(entry).parent)[keep:]:
            if is_ours(path):
                path.unlink(missing_ok=True)

    def before(self, entry: Entry, kind: type[E]) -> Iterator[E]:
        """The entries of that name that began no later, newest first, and read only when asked for."""
        own = self._path(entry)
        paths = [path for path in _newest_first(own.parent) if _time(path) <= _time(own)]
        seen = set(entry.runs)
        for earlier in self._read(paths, kind):
            # Merging again, perhaps with a late or a repeated shard, does not make one run two.
            if earlier.name == entry.name and seen.isdisjoint(earlier.runs):
                seen.update(earlier.runs)
                yield earlier

    def left_behind(self, present: Sequence[Entry], kind: type[E], most: int) -> Iterator[tuple[E, int]]:
        """The last entry of each other name, with how many runs have followed it, if fewer than `most`."""
        own = list(map(self._path, present))
        folders = {path.parent: [_time(other) for other in _newest_first(path.parent)] for path in own}
        if not own or any(time > _time(path) for path in own for time in folders[path.parent]):
            return  # An older run, merged again.
        for folder in sorted(set((self._folder / _SHELVES[kind]).glob("*")) - folders.keys()):
            last = _newest_first(folder)[:1]
            age = max(
                sum(time > _time(path) for path in last for time in times) for times in folders.values()
            )
            if age < most:
                yield from ((entry, age) for entry in self._read(last, kind))

    def latest_columns(self) -> Iterator[ColumnEntry]:
        for folder in sorted(self._folder.glob("tests/*")):
            yield from itertools.islice(self._read(_newest_first(folder), ColumnEntry), _RUNS_FOR_COSTS)

    def _read(self, paths: list[Path], kind: type[E]) -> Iterator[E]:
        for path in paths:
            try:
                yield read_record(path, kind)
            except DamagedFileError as error:
                self.complaints.append(f"left out of the history: {error}")

    def _path(self, entry: Entry) -> Path:
        name = "-".join(re.findall(r"[a-z0-9_]+", entry.name.lower())) or "unnamed"
        folder, runs = self._folder / _SHELVES[type(entry)] / name, digest(sorted(entry.runs))
        # An input with no time of its own keeps that of its first merge.
        known = next(folder.glob(f"[0-9]*-{runs}.json*"), None)
        time = _time(known) if known else re.sub(r"[^\dT]", "", entry.started.partition("+")[0])
        # Of two entries with one time, the fuller sorts last.
        plain = folder / f"{time}-{entry.reported:07}-{runs}.json"
        return plain if plain.exists() else plain.with_suffix(COMPRESSED)


def _newest_first(folder: Path) -> list[Path]:
    return sorted([*folder.glob("[0-9]*.json"), *folder.glob(f"[0-9]*{COMPRESSED}")], reverse=True)


def _time(path: Path) -> str:
    return path.name.partition("-")[0]
