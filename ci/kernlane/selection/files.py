"""The project's files as a record keeps them: a digest of each, and an outline of those in Python."""

import contextlib
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernlane.selection.outline import Outline
from kernlane.source.digests import inputs_among, times_of_huge_files, whole_digest
from kernlane.source.files import loose_files, repositories


@dataclass(frozen=True)
class Files:
    root: Path  # Where the tests run.
    listed: dict[str, str]  # The digests of `listed_files`.
    edited: frozenset[str] = frozenset()  # Those of them that changed while the tests ran.

    def digests(self, others: Iterable[str]) -> dict[str, str]:
        """With those of some folders, and of some other files, which git ignores or a build made."""
        names = set(others) - self.listed.keys()
        folders = {name: _listing(self.root / name) for name in names if name.endswith("/")}
        unlisted = digests_of(self.root, names) | folders
        return unlisted | self.listed | dict.fromkeys(self.edited, "edited during the run")


def listed_files(root: Path) -> list[str]:
    """All that git tracks, and whatever else looks like an input and not like a run's output."""
    found = list(repositories(root))
    tracked = [name for repository in found for name in repository.tracked]
    others = [name for repository in found for name in repository.others] if tracked else loose_files(root)
    return [*tracked, *inputs_among(root, others), *(name for name in others if name.endswith(".so"))]


def digests_of(root: Path, names: Iterable[str]) -> dict[str, str]:
    """Of those that exist."""
    present = sorted(name for name in set(names) if (root / name).is_file() or (root / name).is_symlink())
    return {name: whole_digest(root, [name], times_of_huge_files(root, [name]))[:16] for name in present}


def _listing(folder: Path) -> str:
    names = sorted(path.name for path in folder.glob("*") if path.name != "__pycache__")
    return hashlib.sha256(repr(names).encode()).hexdigest()[:16]


def outlines_of(root: Path, names: Iterable[str]) -> dict[str, Outline]:
    """Of the Python files that can be read and parsed. The tests may have a newer Python than the host."""
    outlines = {}
    for name in names:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            if name.endswith(".py"):
                outlines[name] = Outline((root / name).read_bytes())
    return outlines
