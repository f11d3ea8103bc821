"""Which files a test may depend on, and hashes of them."""

import functools
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernlane.source.files import holds_source, is_skipped, walk
from kernlane.util.stamped_files import is_ours

# Prose, and what running or building leaves behind. Any other file may be a test's input.
_NOT_INPUTS = {"", ".md", ".rst", ".log", ".out", ".err", ".pyc", ".o", ".so"}
_RECIPE = re.compile(r"(?i:(gnu)?makefile|dockerfile|containerfile|justfile)|BUILD|WORKSPACE|SCons\w+")
_HIDDEN_SETTINGS = {".pytest.ini", ".pytest.toml"}

_HEAD_BYTES = 2**24
# A folder of weights must not hold up every run, and nor must a link to a data set.
_WHOLE_BYTES = 2**28
_LINKED_FILES, _LINKED_BYTES = 10_000, 2**20


def is_plain_input(root: Path, name: str) -> bool:
    path = Path(name)
    if path.suffix in _NOT_INPUTS or path.suffix.startswith(".foreign-") or any(map(is_skipped, path.parts)):
        return False
    return _is_users_file(root / path)


def main_digest(root: Path, names: Iterable[str]) -> str:
    """Of the plain inputs' names, sizes and first bytes. Stored runs hold it, so it must stay as it is."""
    digest = hashlib.sha256()
    for name in sorted({name for name in names if is_plain_input(root, name)}):
        with (root / name).open("rb") as file:
            content = hashlib.sha256(file.read(_HEAD_BYTES)).digest()
            digest.update(os.fsencode(f"{name}\0{file.seek(0, os.SEEK_END)}\0") + content)
    return digest.hexdigest()


def inputs_among(root: Path, names: Iterable[str]) -> list[str]:
    """The plain inputs, and also links, scripts, build recipes and packages with a build folder's name."""

    @functools.cache
    def is_searched(folder: Path) -> bool:
        return folder.name in ("", "..") or (is_searched(folder.parent) and holds_source(root / folder))

    return [name for name in names if is_searched(Path(name).parent) and _is_input(root / name)]


def beyond_main_digest(root: Path, names: Iterable[str]) -> Iterator[str]:
    """The inputs of which the main digest says too little, or nothing."""
    for name in inputs_among(root, names):
        status = (root / name).lstat()
        # A link has every permission.
        if status.st_mode & stat.S_IXUSR or status.st_size > _HEAD_BYTES or not is_plain_input(root, name):
            yield name


def whole_digest(root: Path, names: Iterable[str], facts: Iterable[str] = ()) -> str:
    """Of each file's name, mode and content, and of what each link leads to."""
    described = (f"{name}\0{_describe(root, root / name)}" for name in sorted(set(names)))
    return hashlib.sha256(os.fsencode("\0".join([*described, *sorted(facts)]))).hexdigest()


def times_of_huge_files(root: Path, names: Iterable[str]) -> Iterator[str]:
    """These are too large to be read whole, so the time of their last change stands in."""
    for name in names:
        if _is_users_file(root / name) and (status := (root / name).stat()).st_size > _WHOLE_BYTES:
            yield f"{name}\0{int(status.st_mtime)}"


def _is_input(path: Path) -> bool:
    if path.name in _HIDDEN_SETTINGS or _RECIPE.fullmatch(path.name):
        return _is_users_file(path)
    if path.name.startswith(".") or path.suffix.startswith(".foreign-") or path.suffix in _NOT_INPUTS - {""}:
        return False
    if path.is_symlink():
        return holds_source(path)
    return _is_users_file(path) and bool(path.suffix or path.stat().st_mode & stat.S_IXUSR)


def _is_users_file(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file() and not is_ours(path)


def _describe(root: Path, path: Path) -> str:
    if not path.is_symlink():
        return _content(path, _WHOLE_BYTES)
    target, real = Path(os.path.realpath(path)), root.resolve()
    # Machines keep a checkout, and what lies outside it, in different places.
    inside = target.is_relative_to(real)
    place = str(target.relative_to(real)) if inside else "outside"
    if inside or not (os.access(target, os.R_OK) and target.is_dir()) or target in real.parents:
        return f"link\0{place}\0{_content(target, _WHOLE_BYTES)}"
    names = inputs_among(target, itertools.islice(walk(target), _LINKED_FILES))
    return "\0".join(["link", *(f"{name}\0{_content(target / name, _LINKED_BYTES)}" for name in names)])


def _content(path: Path, most_bytes: int) -> str:
    if not (os.access(path, os.R_OK) and path.is_file()):
        return "absent"
    status = path.stat()
    with path.open("rb") as file:
        whole = hashlib.file_digest(file, "sha256").hexdigest() if status.st_size <= most_bytes else ""
    return f"{bool(status.st_mode & stat.S_IXUSR)} {status.st_size} {whole}"
