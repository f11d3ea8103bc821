"""Keep a killed build of a torch extension from hanging every later one.

`torch.utils.cpp_extension` guards a build by creating a file, which a timeout or a kill leaves behind.
"""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import Any

from kernlane.testing.after_import import after_import

_MARK = "Held by a process that also locks the .kernlane file beside this one.\n"


def guard_extension_builds() -> None:
    """Now, or when the module is imported: importing torch here would slow the suites that do without."""
    after_import("torch.utils.cpp_extension", _guard)


def _guard(module: Any) -> None:
    if baton := getattr(module, "FileBaton", None):
        module.FileBaton = lambda path, *more, **named: _Baton(Path(path), baton(path, *more, **named))


class _Baton:
    """torch's lock, taken under one that the kernel releases when its process ends.

    So a file with our mark, found while we hold the second lock, is a dead process's. A file without the
    mark is another program's, and is waited for as torch would.
    """

    def __init__(self, path: Path, baton: Any) -> None:
        self._path = path
        self._baton = baton
        self._handle = -1
        self.wait = baton.wait

    def try_acquire(self) -> bool:
        self._handle = os.open(f"{self._path}.kernlane", os.O_RDWR | os.O_CREAT, 0o666)
        acquired = False
        try:
            is_guarded = _wait_for_lock(self._handle)
            if is_guarded and _is_marked(self._path):
                self._path.unlink()
            acquired = bool(self._baton.try_acquire())
            if acquired and is_guarded:
                self._path.write_text(_MARK)
        finally:
            if not acquired:
                os.close(self._handle)
        return acquired

    def release(self) -> None:
        try:
            self._baton.release()
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self._handle, fcntl.LOCK_UN)  # A forked child may share the handle.
            os.close(self._handle)


def _wait_for_lock(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
    except OSError:
        return False  # Some network file systems have no locks.
    return True


def _is_marked(path: Path) -> bool:
    try:
        return path.read_text() == _MARK
    except FileNotFoundError:
        return False
