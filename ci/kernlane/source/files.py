"""Find a project's files: through git, in every submodule, or without git by walking its folders."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernlane.util.git import find_top, git_or_nothing, list_files

_BUILT = {"__pycache__", "build", "dist", "node_modules", "site-packages"}
_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Repository:
    """One repository's own files. Names are from the project's root, so some start with `..`."""

    top: Path
    tracked: list[str]
    others: list[str]  # Neither tracked nor ignored.
    unwatched: list[str]  # Tracked, but git was told not to look for changes to them.


def repositories(root: Path, top: Path | None = None) -> Iterator[Repository]:
    """The repository around the project, then its submodules and untracked clones, each before its own."""
    top = top or find_top(root)
    tracked, others, unwatched, nested = (list[str]() for _ in range(4))
    for row in dict.fromkeys(list_files(top, "--stage", "-v")):
        details, _, name = row.partition("\t")
        tag, mode, *_ = details.split()
        (nested if mode == _SUBMODULE_MODE else tracked).append(name)
        if tag != "H":
            unwatched.append(name)
    for name in list_files(top, "--others", "--exclude-standard"):
        is_clone = name.endswith("/") and not any(map(is_skipped, Path(name).parts))
        (nested if is_clone else others).append(name)
    inner = [top / name for name in dict.fromkeys(nested) if not (top / name).is_symlink()]
    # A submodule's folder may be empty, or hold files that were copied in.
    copied = [folder for folder in inner if not (folder / ".git").exists() or find_top(folder) != folder]
    others += [os.path.relpath(folder / name, top) for folder in copied for name in loose_files(folder)]
    yield Repository(top, *(names_from(root, top, names) for names in (tracked, others, unwatched)))
    for folder in inner:
        if folder not in copied:
            yield from repositories(root, folder)


def names_from(root: Path, top: Path, names: list[str]) -> list[str]:
    real = root.resolve()
    return names if top == real else [os.path.relpath(top / name, real) for name in names]


def project_files(root: Path) -> list[str]:
    """What git tracks or could, submodules included. Without git, all but hidden and built folders."""
    names = (name for found in repositories(root) for name in (*found.tracked, *found.others))
    return list(dict.fromkeys(name for name in names if not name.startswith("../"))) or loose_files(root)


def loose_files(root: Path) -> list[str]:
    """The files of a copy without git. It is lent an empty repository, to leave out what git would."""
    names = list(walk(root))
    if not any(Path(name).name == ".gitignore" for name in names):
        return names
    with tempfile.TemporaryDirectory() as repository:
        lent = (f"--git-dir={repository}", f"--work-tree={root}")
        git_or_nothing(root, *lent, "init")
        ignored = git_or_nothing(root, *lent, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    return sorted(set(names) - set(ignored.split("\0")))


def walk(root: Path) -> Iterator[str]:
    """Files and links, in order, less hidden and built folders and virtual environments."""
    for folder, folders, files in os.walk(root):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        folders[:] = sorted(name for name in folders if holds_source(Path(folder, name)))
        yield from (os.path.relpath(Path(folder, name), root) for name in sorted([*files, *links]))


def holds_source(folder: Path) -> bool:
    if is_skipped(folder.name):
        return folder.name in ("build", "dist") and os.access(folder / "__init__.py", os.F_OK)
    return not os.access(folder / "pyvenv.cfg", os.F_OK)


def is_skipped(part: str) -> bool:
    return part.startswith(".") or part.endswith(".egg-info") or part in _BUILT
