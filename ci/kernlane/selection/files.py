"""The project's files as a record keeps them: a digest of each, and an outline of those in Python."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from kernlane.selection.outline import Outline
from kernlane.source.digests import inputs_among, times_of_huge_files, whole_digest
from kernlane.source.files import loose_files, repositories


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


def outlines_of(root: Path, names: Iterable[str]) -> dict[str, Outline]:
    """Of the Python files that can be read and parsed. The tests may have a newer Python than the host."""
    outlines = {}
    for name in names:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            if name.endswith(".py"):
                outlines[name] = Outline((root / name).read_bytes())
    return outlines
