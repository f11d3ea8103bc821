"""Finished builds, each in a folder named after everything that went into it.

KEY/
    in-use          locked by one run while it builds, and then by all that use the build
    outcome.json    written last, so a build that was cut short has none
    build.log
    work/           the only folder that the build can write in

The kernel releases a lock when its process ends, however that ends, so none is ever left behind.
"""

import contextlib
import fcntl
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kernlane.contract.layout import BUILD_LOG
from kernlane.util.errors import CannotRunError
from kernlane.util.stamped_files import DamagedFileError, read_record, write_record
from kernlane.util.text import say

KEPT_BUILDS = 10
_IN_USE = "in-use"
_RETRY_SECONDS = 0.3


@dataclass(frozen=True)
class Outcome:
    attempt: str  # Tells two tries at one build apart.
    code: int | None  # The command's exit code. A build that hung has none.
    times: dict[str, int]  # When each file of a finished build was last written.


@dataclass(frozen=True)
class Slot:
    folder: Path

    @property
    def work(self) -> Path:
        return self.folder / "work"

    @property
    def log(self) -> Path:
        return self.folder / BUILD_LOG

    @property
    def _record(self) -> Path:
        return self.folder / "outcome.json"

    @contextlib.contextmanager
    def filled(self, build: Callable[[], int | None], cancelled: threading.Event) -> Iterator[Outcome]:
        """Hold the build, and make it first unless it is there, or another run is making it."""
        before, announced = self._outcome(), False
        while not cancelled.is_set():
            with self._locked(fcntl.LOCK_SH) as is_held:
                if is_held and (outcome := self._usable(before)):
                    os.utime(self.folder / _IN_USE)
                    yield outcome
                    return
            with self._locked(fcntl.LOCK_EX) as is_held:
                if is_held:
                    if not self._usable(before):
                        self._fill(build)
                    continue
            if not announced:
                say("waiting for another run, which has the build of this source")
                announced = True
            cancelled.wait(_RETRY_SECONDS)
        raise CannotRunError("the run was cancelled before any test started")

    def discard_if_idle(self) -> None:
        with self._locked(fcntl.LOCK_EX) as is_held:
            if is_held:
                self._record.unlink(missing_ok=True)
                shutil.rmtree(self.work, ignore_errors=True)
                shutil.rmtree(self.folder, ignore_errors=True)

    def _usable(self, before: Outcome | None) -> Outcome | None:
        """A failure counts only if we were there for it: its cause may have been the machine."""
        if not (outcome := self._outcome()):
            return None
        if outcome.code != 0:
            return outcome if outcome != before else None
        # On the host, nothing stops a test from changing the build.
        is_intact = all(_written_at(self.work / name) == time for name, time in outcome.times.items())
        return outcome if is_intact and self.log.exists() else None

    def _outcome(self) -> Outcome | None:
        try:
            return read_record(self._record, Outcome)
        except DamagedFileError:
            return None

    def _fill(self, build: Callable[[], int | None]) -> None:
        self._record.unlink(missing_ok=True)
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        code = None
        try:
            code = build()
        finally:
            if code != 0:
                shutil.rmtree(self.work, ignore_errors=True)
        write_record(self._record, Outcome(uuid.uuid4().hex, code, dict(self._times())))

    def _times(self) -> Iterator[tuple[str, int]]:
        for folder, folders, files in os.walk(self.work):
            folders[:] = [name for name in folders if name != "__pycache__"]
            for path in (Path(folder, name) for name in files):
                yield str(path.relative_to(self.work)), _written_at(path)

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[bool]:
        self.folder.mkdir(parents=True, exist_ok=True)
        # A file open for writing, because NFS locks nothing else.
        with (self.folder / _IN_USE).open("a+b") as file:
            yield self._take(file, mode)

    def _take(self, file: BinaryIO, mode: int) -> bool:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
            # The slot may have been discarded since the file was opened.
            return os.path.samestat(os.fstat(file.fileno()), (self.folder / _IN_USE).stat())
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError as error:
            raise CannotRunError(
                f"{self.folder} cannot be locked: {error.strerror}; set XDG_CACHE_HOME to a local folder"
            ) from None


def discard_old_builds(store: Path) -> None:
    markers = sorted(store.glob(f"*/{_IN_USE}"), key=_written_at, reverse=True)
    for marker in markers[KEPT_BUILDS:]:
        with contextlib.suppress(OSError):  # Another run may be at the same task.
            Slot(marker.parent).discard_if_idle()


def _written_at(path: Path) -> int:
    try:
        return path.lstat().st_mtime_ns
    except OSError:
        return 0
