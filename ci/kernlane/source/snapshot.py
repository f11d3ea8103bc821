"""Which source a run tested."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernlane.source.secrets import PRIVATE_KEY, looks_secret
from kernlane.source.untracked import NewFile, record_files
from kernlane.util.git import find_commit, find_top, git_or_nothing, list_files
from kernlane.util.stamped_files import is_ours

# Prose, and what running or building leaves behind. Any other file may be a test's input.
_NOT_INPUTS = {"", ".md", ".rst", ".log", ".out", ".err", ".pyc", ".o", ".so"}
_HASHED_BYTES = 2**24  # Of each file, beside its size: a folder of weights must not hold up every run.
_BUILT = {"__pycache__", "build", "dist", "node_modules", "site-packages"}
_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Source:
    # Of the code, settings and data. A checkout and a copy of it without .git have the same one.
    digest: str
    commit: str | None = None
    diff: str = ""  # Uncommitted changes to tracked files, in the whole repository.
    untracked: tuple[str, ...] = ()  # Those that are in the digest.
    new_files: tuple[NewFile, ...] = ()  # Paths are from the project's root, so some start with `..`.
    unrecorded: tuple[str, ...] = ()  # New or changed files that were too large, or not fit to be copied.

    def same_as(self, other: "Source") -> bool:
        comparable = self.commit is not None and other.commit is not None
        if comparable and (self.commit, self.diff) != (other.commit, other.diff):
            return False
        return self.digest == other.digest

    def __str__(self) -> str:
        files = f"files {self.digest[:8]}"
        if self.commit is None:
            return files
        is_changed = self.diff or self.untracked or self.unrecorded
        return f"{self.commit[:8]} with changes ({files})" if is_changed else self.commit[:8]


def read_source(root: Path) -> Source:
    commit, tracked = find_commit(root, "HEAD"), list_files(root, "--cached")
    if not (commit and tracked):
        return Source(_digest(root, _without_ignored(root, list(_walk(root)))))
    others = list_files(root, "--others", "--exclude-standard", "--", ":/")
    untracked = tuple(name for name in others if _is_input(root, name))
    diff, secret = _read_diff(root)
    plain, skipped = _set_skipped_apart(root, others)
    new, unfit = record_files(root, plain)
    unrecorded = tuple(sorted({*secret, *skipped, *unfit}))
    return Source(_digest(root, [*tracked, *untracked]), commit, diff, untracked, new, unrecorded)


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def project_files(root: Path) -> list[str]:
    """What git tracks or could, or without git, all but hidden and built folders."""
    return list_files(root, "--cached", "--others", "--exclude-standard") or list(_walk(root))


def _read_diff(root: Path) -> tuple[str, list[str]]:
    """The patch, and the changed files that it leaves out as secret."""
    top = find_top(root)

    def diff(*options: str) -> str:
        # Unlike `git diff`, this ignores the user's taste in patches, so `git apply` can read it.
        return git_or_nothing(top, "diff-index", *options)

    # --name-only would also list the files that were only touched.
    changed = [row.split("\t", 2)[2] for row in diff("--numstat", "-z", "HEAD").split("\0")[:-1]]
    # A patch shows what was deleted too.
    with_keys = diff("--name-only", "-z", "--text", f"-G{PRIVATE_KEY}", "HEAD").split("\0")
    secret = [name for name in changed if name in with_keys or looks_secret(top, name)]
    patch = diff("--patch", "--binary", "HEAD", "--", ".", *(f":(exclude,literal){name}" for name in secret))
    return patch, [os.path.relpath(top / name, root) for name in secret]


def _set_skipped_apart(root: Path, names: list[str]) -> tuple[list[str], set[str]]:
    """Secrets live in hidden files, and bulk in built folders. Such a folder stands for all that is in it."""
    plain, skipped = [], set[str]()
    for name in names:
        parts = Path(name).parts
        depth = next((n for n, part in enumerate(parts, 1) if part != ".." and _is_skipped(part)), 0)
        place = "/".join(parts[:depth]) + "/" if depth < len(parts) else name
        if not depth:
            plain.append(name)
        elif not (place in skipped or "__pycache__" in parts or _is_from_a_run(root / name)):
            skipped.add(place)
    return plain, skipped


def _is_from_a_run(path: Path) -> bool:
    return os.access(path, os.R_OK) and is_ours(path)


def _is_input(root: Path, name: str) -> bool:
    path = Path(name)
    if path.suffix in _NOT_INPUTS or path.suffix.startswith(".foreign-") or any(map(_is_skipped, path.parts)):
        return False
    return os.access(root / path, os.R_OK) and (root / path).is_file() and not is_ours(root / path)


def _is_skipped(part: str) -> bool:
    return part.startswith(".") or part.endswith(".egg-info") or part in _BUILT


def _digest(root: Path, names: list[str]) -> str:
    digest = hashlib.sha256()
    for name in sorted({name for name in names if _is_input(root, name)}):
        with (root / name).open("rb") as file:
            content = hashlib.sha256(file.read(_HASHED_BYTES)).digest()
            digest.update(os.fsencode(f"{name}\0{file.seek(0, os.SEEK_END)}\0") + content)
    return digest.hexdigest()


def _without_ignored(root: Path, names: list[str]) -> list[str]:
    """Leave out of a copy what its checkout would, by lending it an empty repository."""
    if not (root / ".gitignore").is_file():
        return names
    with tempfile.TemporaryDirectory() as repository:
        lent = (f"--git-dir={repository}", f"--work-tree={root}")
        git_or_nothing(root, *lent, "init")
        ignored = git_or_nothing(root, *lent, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    return list(set(names) - set(ignored.split("\0")))


def _walk(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        kept = [name for name in folders if not _is_skipped(name)]
        folders[:] = [name for name in kept if not Path(folder, name, "pyvenv.cfg").exists()]
        yield from (os.path.relpath(Path(folder, name), root) for name in files)
