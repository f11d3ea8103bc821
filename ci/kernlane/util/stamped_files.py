"""Stored files: stamped with their format, replaced atomically, and told apart from other people's."""

import contextlib
import fcntl
import gzip
import itertools
import json
import os
import re
import sys
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

from kernlane.util.errors import CannotRunError, KernlaneError, UsageError
from kernlane.util.text import one_line
from kernlane.util.typed_data import parse, plain

T = TypeVar("T")

FORMAT = 1
STAMP = {"generator": "kernlane", "format": FORMAT}
TEXT_STAMP = f"generator: kernlane, format: {FORMAT}"
COMPRESSED = ".json.gz"  # A record whose name ends so is gzipped.
_DAMAGED_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)


class DamagedFileError(KernlaneError):
    """A stored file cannot be believed. The message names it."""

    exit_code = CannotRunError.exit_code


def is_ours(path: Path) -> bool:
    """Whether the file begins with the stamp, in any of its spellings."""
    if path.is_symlink() or not path.is_file():
        return False
    with contextlib.suppress(*_DAMAGED_GZIP):
        return re.search(rb"generator\W+kernlane\W+format", _read(path, 120)) is not None
    return False


def _read(path: Path, size: int = -1) -> bytes:
    with gzip.open(path) if path.name.endswith(COMPRESSED) else path.open("rb") as file:
        return file.read(size)


def resolved(path: Path) -> Path:
    try:
        return path.resolve()
    except RuntimeError:
        raise UsageError(f"{path} is a loop of symbolic links; name a real file or folder") from None


def check_out_folder(path: Path, flag: str = "--out") -> None:
    path = resolved(path)
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is a file; give {flag} a folder")


def write_text(path: Path, text: str | Iterable[str]) -> None:
    with replacing(path) as file:
        file.writelines([text] if isinstance(text, str) else text)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Replace a stamped file in one step. Somebody else's file of that name is moved aside."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not is_ours(path):
        names = (path.with_name(f"{path.name}.foreign-{number}") for number in itertools.count(1))
        aside = path.rename(next(name for name in names if not name.exists()))
        print(one_line(f"kernlane did not write {path}, so it is kept as {aside.name}"), file=sys.stderr)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")  # Machines that share a disk share pids.
    try:
        with partial.open("w", encoding="utf-8") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def start_log(path: Path) -> None:
    write_text(path, f"# {TEXT_STAMP}\n")


def write_record(path: Path, record: Any, indent: int | None = 1) -> None:
    """Leave out the `indent` of a large record, since only then does Python use its quick encoder."""
    data = (json.dumps(STAMP | plain(record), indent=indent) + "\n").encode()
    with replacing(path) as file:
        file.buffer.write(gzip.compress(data, 6) if path.name.endswith(COMPRESSED) else data)


def read_record(path: Path, kind: type[T]) -> T:
    try:
        data = json.loads(_read(path))
    except _DAMAGED_GZIP as error:
        raise DamagedFileError(f"{path} is not valid gzip: {error}") from None
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is not valid JSON: {error}") from None
    check_format(data.get("format") if isinstance(data, dict) else None, path)
    try:
        return parse(kind, data, str(path))
    except UsageError as error:
        raise DamagedFileError(str(error)) from None


def check_format(found: object, path: Path) -> None:
    if not str(found).isdecimal():
        raise DamagedFileError(f"{path} was not written by kernlane")
    if int(str(found)) > FORMAT:
        raise UsageError(
            f"{path} has format {found}, and this kernlane reads up to {FORMAT}; upgrade kernlane"
        )


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Keep other runs out of a folder. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another run is writing to {folder}; wait for it, or pass another --out"
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(handle)
