"""A recorded source, restored beside the checkout. The checkout and its repository are only read."""

import base64
import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernlane.source.snapshot import Source, project_files
from kernlane.util.errors import UsageError
from kernlane.util.git import find_commit, find_top, git, list_files


@dataclass(frozen=True)
class Tree:
    checkout: Path  # The project's root in the user's checkout.
    root: Path  # The same in the copy.
    top: Path  # Of the copy's repository, which may hold more than the project.

    @property
    def logs(self) -> Path:
        return self.top.with_name("logs")

    def place_of(self, path: Path) -> Path:
        """The copy of a path in the checkout. An ignored folder, as of installed packages, has none."""
        real, top = Path(os.path.realpath(path)), self._top_above(self.checkout)
        if not real.is_relative_to(top):
            return path
        copy = self.top / real.relative_to(top)
        if copy.exists() or not real.exists():
            return copy
        is_source = list_files(top, "--cached", "--others", "--exclude-standard", "--", f":(literal){real}")
        return copy if is_source else path

    def is_in_checkout(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._top_above(self.checkout))

    def redirect(self, argument: str, recorded_root: str | None) -> str:
        """Point an argument's absolute paths at the copy, if they lead into this checkout or the run's."""
        tops = {self._top_above(Path(root)) for root in (self.checkout, recorded_root or self.checkout)}
        paths = [Path(path) for path in re.findall(r"/[^:,=]*", argument)]
        links = {up for path in paths for up in (path, *path.parents) if Path(os.path.realpath(up)) in tops}
        spellings = "|".join(re.escape(str(top)) for top in sorted(tops | links, reverse=True))
        pattern = rf"(^|^-\w|[\s:,=@])(?:{spellings})(?=$|[\s:,/])"
        return re.sub(pattern, lambda match: f"{match[1]}{self.top}", argument)

    def _top_above(self, root: Path) -> Path:
        """The top of the repository in which the project's root is this."""
        return Path(os.path.normpath(root / os.path.relpath(self.top, self.root)))

    def switch(self, commit: str) -> None:
        git(self.top, "checkout", "--quiet", "--force", "--detach", commit)
        git(self.top, "clean", "--quiet", "--force", "-dx")

    def add_changes(self, source: Source) -> None:
        if source.diff:
            git(self.top, "apply", "--whitespace=nowarn", feed=source.diff)
        for file in source.new_files:
            path = (self.root / file.path).resolve()
            if not path.is_relative_to(self.top) or ".git" in path.relative_to(self.top).parts:
                raise UsageError(f"the run names {file.path}, outside the source; copy the run folder again")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(file.base64))
            path.chmod(0o755 if file.executable else 0o644)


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


def _clone(top: Path, copy: Path, commit: str) -> None:
    # A shared clone sees commits that no branch holds, and unlike a worktree leaves no trace.
    git(copy.parent, "clone", "--quiet", "--shared", "--no-checkout", str(top), str(copy))
    if not find_commit(copy, commit):  # git does not share a shallow repository, and copies its branches.
        git(copy, "fetch", "--quiet", "--update-shallow", "--no-tags", str(top), commit)


def _copy_files(tree: Tree) -> None:
    for name in project_files(tree.checkout):
        if (file := tree.checkout / name).is_file():
            (tree.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, tree.root / name)
