"""Temporary folders that a later process clears away if this one is killed."""

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "kernlane-scratch-"
_LOCK = "in-use"


@functools.cache
def scratch_folder(parent: Path | None = None) -> Path:
    """This process's own folder, by default in the system's place for them. Make temporary files in it."""
    clear_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    atexit.register(_remove, folder)
    # The handle stays open, so the lock ends with the process. The file gets its name once it is locked.
    handle, unnamed = tempfile.mkstemp(dir=folder)
    with contextlib.suppress(OSError):  # Where nothing can be locked, nothing is taken for abandoned.
        fcntl.flock(handle, fcntl.LOCK_EX)
        Path(unnamed).rename(folder / _LOCK)
    return folder


def clear_abandoned(parent: Path | None = None) -> None:
    """Remove this user's scratch folders whose process has ended."""
    for folder in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / _LOCK).open("rb+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(folder)


def _remove(folder: Path) -> None:
    """The lock goes last, so that a removal which is cut short is taken up again."""
    for place, folders, _ in os.walk(folder):
        for inner in (Path(place, name) for name in folders):
            with contextlib.suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)  # A test may leave a folder read-only.
    for inner in folder.glob("*/"):
        shutil.rmtree(inner, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
