"""Which source a run tested."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernlane.source.digests import (
    beyond_main_digest,
    inputs_among,
    is_plain_input,
    main_digest,
    times_of_huge_files,
    whole_digest,
)
from kernlane.source.files import is_skipped, loose_files, names_from, project_files, repositories
from kernlane.source.secrets import PRIVATE_KEY, looks_secret
from kernlane.source.untracked import NewFile, record_files
from kernlane.util.git import find_commit, git_or_nothing, list_files
from kernlane.util.stamped_files import is_ours

__all__ = ["Source", "Submodule", "listed", "project_files", "read_source"]

_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Submodule:
    """A repository inside the project's, at any depth. An untracked clone counts as one."""

    path: str  # From the project's root.
    commit: str  # The one that was checked out, which need not be the one that its parent records.
    diff: str = ""  # Uncommitted changes to its tracked files, to be applied in its own folder.


@dataclass(frozen=True)
class Source:
    # Of the code, settings and data. A checkout and a copy of it without .git have the same one.
    digest: str
    commit: str | None = None
    diff: str = ""  # Uncommitted changes to tracked files, in the whole repository.
    untracked: tuple[str, ...] = ()  # Those that are in the digest.
    new_files: tuple[NewFile, ...] = ()  # Paths are from the project's root, so some start with `..`.
    unrecorded: tuple[str, ...] = ()  # New or changed files that were too large, or not fit to be copied.
    submodules: tuple[Submodule, ...] = ()  # Each comes before those inside it.
    # Two more digests, which the first release did not store. A copy without .git shares the first.
    details: str | None = None  # Of modes, links, scripts, and the rest of large files.
    edits: str | None = None  # Of all that no commit holds, whether or not it is recorded here.

    def same_as(self, other: "Source") -> bool:
        pairs = [(self.digest, other.digest), (self.details, other.details)]
        if (self.commit is None) == (other.commit is None):
            pairs += [(self.commit, other.commit), (self.diff, other.diff), (self.edits, other.edits)]
        return all(ours == theirs for ours, theirs in pairs if None not in (ours, theirs))

    @property
    def revision(self) -> str:
        """One hash, which any change to what is tested changes."""
        parts = (self.digest, self.details, self.commit, self.diff, self.edits)
        return hashlib.sha256(os.fsencode("\0".join(filter(None, parts)))).hexdigest()

    def __str__(self) -> str:
        files = f"files {self.digest[:8]}"
        if self.commit is None:
            return files
        is_changed = self.diff or self.untracked or self.unrecorded or any(s.diff for s in self.submodules)
        return f"{self.commit[:8]} with changes ({files})" if is_changed else self.commit[:8]


@dataclass(frozen=True)
class _Changes:
    """To the tracked files of one repository. Names are from the project's root."""

    patch: str
    names: list[str]
    secret: list[str]  # The patch leaves these out.


def read_source(root: Path) -> Source:
    commit = find_commit(root, "HEAD")
    if not (commit and list_files(root, "--cached")):
        return _read_copy(root)
    found = list(repositories(root))
    changes = [_read_changes(root, repository.top) for repository in found]
    submodules = tuple(
        Submodule(os.path.relpath(repository.top, root.resolve()), head, change.patch)
        for repository, change in zip(found[1:], changes[1:], strict=True)
        if (head := find_commit(repository.top, "HEAD"))
    )
    others = [name for repository in found for name in repository.others]
    names = [*(name for repository in found for name in repository.tracked), *others]
    own = [name for name in names if not name.startswith("../")]
    plain, skipped = _set_skipped_apart(root, others)
    new, unfit = record_files(root, plain)

    new_inputs = inputs_among(root, others)
    edited = [name for change in changes for name in change.names]
    edited += [name for repository in found for name in repository.unwatched if os.path.lexists(root / name)]
    facts = [*times_of_huge_files(root, new_inputs), *(f"{s.path}\0{s.commit}\0{s.diff}" for s in submodules)]
    return Source(
        digest=main_digest(root, own),
        commit=commit,
        diff=changes[0].patch,
        untracked=tuple(name for name in others if is_plain_input(root, name)),
        new_files=new,
        unrecorded=tuple(sorted({*(name for change in changes for name in change.secret), *skipped, *unfit})),
        submodules=submodules,
        details=whole_digest(root, beyond_main_digest(root, own)),
        edits=whole_digest(root, [*edited, *new_inputs], facts),
    )


def _read_copy(root: Path) -> Source:
    names = loose_files(root)
    special = list(beyond_main_digest(root, names))
    edits = whole_digest(root, (), times_of_huge_files(root, special))
    return Source(main_digest(root, names), details=whole_digest(root, special), edits=edits)


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _read_changes(root: Path, top: Path) -> _Changes:
    def diff(*options: str) -> str:
        # Unlike `git diff`, this ignores the user's taste in patches, so `git apply` can read it.
        return git_or_nothing(top, "diff-index", "--ignore-submodules=dirty", *options)

    # --name-only would also list the files that were only touched.
    changed = [row.split("\t", 2)[2] for row in diff("--numstat", "-z", "HEAD").split("\0")[:-1]]
    # A patch shows what was deleted too.
    with_keys = diff("--name-only", "-z", "--text", f"-G{PRIVATE_KEY}", "HEAD").split("\0")
    secret = [name for name in changed if name in with_keys or looks_secret(top, name)]
    patch = diff("--patch", "--binary", "HEAD", "--", ".", *(f":(exclude,literal){name}" for name in secret))
    return _Changes(patch, names_from(root, top, changed), names_from(root, top, secret))


def _set_skipped_apart(root: Path, names: list[str]) -> tuple[list[str], set[str]]:
    """Secrets live in hidden files, and bulk in built folders. Such a folder stands for all that is in it."""
    plain, skipped = [], set[str]()
    for name in names:
        parts = Path(name).parts
        depth = next((n for n, part in enumerate(parts, 1) if part != ".." and is_skipped(part)), 0)
        place = "/".join(parts[:depth]) + "/" if depth < len(parts) else name
        if not depth:
            plain.append(name)
        elif not (place in skipped or "__pycache__" in parts or _is_from_a_run(root / name)):
            skipped.add(place)
    return plain, skipped


def _is_from_a_run(path: Path) -> bool:
    return os.access(path, os.R_OK) and is_ours(path)
