"""The files that a build starts from: the source with its submodules, and nothing that was built before."""

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernlane.source.files import loose_files, repositories
from kernlane.source.snapshot import listed
from kernlane.util.errors import CannotRunError
from kernlane.util.git import list_files
from kernlane.util.stamped_files import is_ours
from kernlane.util.text import say

_SUBMODULE_MODE = "160000"
_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_COMPILED = re.compile(r".*\.(so(\.\d+)*|o|a|cubin|fatbin)")
# What building and running leave behind. Such a path is source only if git tracks it.
_LEFTOVER = re.compile(
    rf"""
    (.*/)?(\.[^/]+|[^/]+\.egg-info|__pycache__|build|_skbuild|CMakeFiles|dist|node_modules|site-packages)/.*
    | {_COMPILED.pattern} | .*\.(pyc|log|out|err) | (.*/)?CMakeCache\.txt
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class SourceFiles:
    top: Path
    names: Sequence[str]  # From `top`.

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in self.names:
            digest.update(os.fsencode(f"{name}\0{self._content(name)}\0"))
        return digest.hexdigest()

    def copy_to(self, folder: Path) -> "SourceFiles":
        folder.mkdir(parents=True)
        for name in self.names:
            original, copy = self.top / name, folder / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if original.is_symlink():
                copy.symlink_to(self._link_target(original))
            else:
                shutil.copyfile(original, copy)
                copy.chmod(0o755 if _is_executable(original) else 0o644)
                if _COMPILED.fullmatch(name):
                    os.utime(copy, (1, 1))  # If make has a rule for a committed one, it must use it.
        return SourceFiles(folder, self.names)

    def _content(self, name: str) -> str:
        path = self.top / name
        try:
            if path.is_symlink():
                return f"link to {self._link_target(path)}"
            with path.open("rb") as file:
                return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {_is_executable(path)}"
        except OSError as error:
            raise CannotRunError(
                f"{path} cannot be copied for the build: {error.strerror}; fix that, or have git ignore it"
            ) from None

    def _link_target(self, link: Path) -> str:
        """No link leads from the copy into the checkout, and one that leaves both still arrives."""
        target = Path(os.path.normpath(link.parent / link.readlink()))
        return os.path.relpath(target, link.parent) if target.is_relative_to(self.top) else str(target)


def source_files(top: Path, store: Path) -> SourceFiles:
    """Those of the repository at `top`. The store of builds may lie inside it."""
    found = list(repositories(top))
    tracked = [name for repository in found for name in repository.tracked]
    others = [name for repository in found for name in repository.others]
    new = [
        name
        for name in (others if tracked else loose_files(top))
        if not (_LEFTOVER.fullmatch(name) or (top / name).is_relative_to(store) or _is_from_a_run(top / name))
    ]
    names = {name for name in (*tracked, *new) if (top / name).is_symlink() or (top / name).is_file()}
    return SourceFiles(top, sorted(names))


def submodules_of(top: Path) -> dict[Path, str]:
    """The folder of each of a repository's own submodules, with the commit that it should be at."""
    rows = (row.partition("\t") for row in list_files(top, "--stage"))
    return {top / name: facts.split()[1] for facts, _, name in rows if facts.startswith(_SUBMODULE_MODE)}


def warn_of_empty_submodules(top: Path) -> None:
    folders = (folder for repository in repositories(top) for folder in submodules_of(repository.top))
    if empty := [str(folder.relative_to(top)) for folder in folders if not any(folder.glob("*"))]:
        fix = "if the build needs them, run `git submodule update --init --recursive`"
        say(f"warning: these submodules are empty: {listed(empty)}; {fix}")


def _is_from_a_run(path: Path) -> bool:
    return os.access(path, os.R_OK) and is_ours(path)


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)


def ignored_libraries(root: Path) -> list[str]:
    """Compiled files that lie among the source, and that no commit holds."""
    ignored = list_files(root, "--others", "--ignored", "--exclude-standard", "--directory")
    return list(filter(_LIBRARY.fullmatch, ignored))


def warn_of_stale_libraries(root: Path) -> None:
    if libraries := ignored_libraries(root):
        say(
            f"warning: git ignores {listed(libraries)}, so tests may pass on an old build of other source; "
            "set build in [tool.kernlane] to have the source built for each run"
        )
