"""A recorded source, restored beside the checkout. The checkout and its repository are only read."""

import base64
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernlane.build.copy import Copy
from kernlane.build.files import submodules_of
from kernlane.source.files import project_files, repositories
from kernlane.source.snapshot import Source
from kernlane.util.errors import UsageError
from kernlane.util.git import find_commit, find_top, git


@dataclass(frozen=True)
class Tree(Copy):
    @property
    def logs(self) -> Path:
        return self.top.with_name("logs")

    def switch(self, commit: str) -> None:
        """To exactly that commit, with its submodules where the checkout has them."""
        self._check_out(self.top, commit)

    def _check_out(self, repository: Path, commit: str) -> None:
        git(repository, "checkout", "--quiet", "--force", "--no-recurse-submodules", "--detach", commit)
        # Twice, for a submodule that only another commit has.
        git(repository, "clean", "--quiet", "--force", "--force", "-dx")
        for folder, wanted in submodules_of(repository).items():
            self._restore_submodule(folder, wanted)

    def _restore_submodule(self, folder: Path, commit: str) -> bool:
        """Nothing is fetched. If the checkout lacks the commit, the folder is left empty."""
        original = self._top_above(self.checkout) / folder.relative_to(self.top)
        if not ((original / ".git").exists() and find_commit(original, commit)):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            return False
        if not ((folder / ".git").exists() and find_commit(folder, commit)):
            shutil.rmtree(folder, ignore_errors=True)
            _clone(original, folder, commit)
        self._check_out(folder, commit)
        return True

    def lacking_submodules(self) -> list[str]:
        folders = (folder for found in repositories(self.root) for folder in submodules_of(found.top))
        return [os.path.relpath(folder, self.root) for folder in folders if not (folder / ".git").exists()]

    def add_changes(self, source: Source) -> None:
        _apply(self.top, source.diff)
        for submodule in source.submodules:
            if self._restore_submodule(folder := self._inside(submodule.path), submodule.commit):
                _apply(folder, submodule.diff)
        for file in source.new_files:
            path = self._inside(file.path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(file.base64))
            path.chmod(0o755 if file.executable else 0o644)

    def _inside(self, name: str) -> Path:
        path = (self.root / name).resolve()
        if self.top not in path.parents or ".git" in path.relative_to(self.top).parts:
            raise UsageError(f"the run names {name}, outside the source; copy the run folder again")
        return path


@contextlib.contextmanager
def restored(checkout: Path, source: Source, *, keep: bool = False) -> Iterator[Tree]:
    """A run made without git recorded no source, so the checkout's own files stand in for it."""
    if source.commit and not find_commit(checkout, source.commit):
        fix = f"go to its checkout, or `git fetch origin {source.commit}`"
        raise UsageError(f"{checkout} lacks the run's commit; {fix}")
    top = find_top(checkout)
    beside = top.parent if top.name and os.access(top.parent, os.W_OK) else None
    folder = Path(tempfile.mkdtemp(prefix=f"{top.name}-repro-", dir=beside)).resolve()
    tree = Tree(checkout, folder / "source" / checkout.relative_to(top), folder / "source")
    try:
        if source.commit:
            _clone(top, tree.top, source.commit)
            tree.switch(source.commit)
            tree.add_changes(source)
        else:
            _copy_files(tree)
        yield tree
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


def _apply(repository: Path, patch: str) -> None:
    if patch:
        git(repository, "apply", "--whitespace=nowarn", feed=patch)


def _clone(top: Path, copy: Path, commit: str) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    # A shared clone sees commits that no branch holds, and unlike a worktree leaves no trace.
    git(copy.parent, "clone", "--quiet", "--shared", "--no-checkout", str(top), str(copy))
    if not find_commit(copy, commit):  # git does not share a shallow repository, and copies its branches.
        git(copy, "fetch", "--quiet", "--update-shallow", "--no-tags", str(top), commit)


def _copy_files(tree: Tree) -> None:
    for name in project_files(tree.checkout):
        if (file := tree.checkout / name).is_file():
            (tree.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, tree.root / name)
