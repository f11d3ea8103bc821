"""A test process's line to the host: its events, its log, and the timer that ends it if it hangs."""

import contextlib
import faulthandler
import os
import sys
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.layout import MAIN, log_path
from kernlane.contract.messages import Began, Ended, Event, encode
from kernlane.model.results import Result
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import start_log
from kernlane.util.text import excerpt, one_line


class Channel:
    """One for each test process, for as long as that lives.

    `begin` and `end` enclose each test and each import of a file. Between them the timer is armed, and
    `output` gives what has been printed. A process that dies there leaves a beginning with no end,
    from which the host knows what to blame.
    """

    def __init__(self, folder: Path, worker: str) -> None:
        self.folder = folder
        self.worker = worker
        self.log = log_path(folder, worker)
        if worker != MAIN:
            start_log(self.log)
        self._handle = os.open(self.log, os.O_WRONLY | os.O_APPEND)
        self._events = Journal(folder / layout.EVENTS)
        self.offset = 0  # Where in the log the current test's output begins.
        self._deadline = 0.0

    def send(self, event: Event) -> None:
        self._events.append(encode(event))

    def capture_output(self) -> None:
        """Send all output straight to the log. pytest's own capture would die with a crashing test."""
        _flush()
        os.dup2(self._handle, 1)
        os.dup2(self._handle, 2)

    def write(self, text: str) -> None:
        _flush()
        os.write(self._handle, f"{text}\n".encode(errors="backslashreplace"))

    def output(self) -> str:
        """What was printed since `begin`."""
        _flush()
        return excerpt(self.log, self.offset)

    def begin(self, item_id: str, limit: float) -> None:
        self.write(f"\n>>> {one_line(item_id)}")
        self.offset = self.log.stat().st_size
        self._deadline = _now() + limit
        self.send(Began(self.worker, item_id, limit, self.offset))
        self.arm()

    def arm(self) -> None:
        """Dump every stack and exit at the deadline. The timer is a C thread, and needs no GIL."""
        remaining = max(self._deadline - _now(), 0.01)
        faulthandler.dump_traceback_later(remaining, exit=True, file=self._handle)

    def end(self, result: Result | None, *, retire: bool = False) -> None:
        """Report what was begun. With `retire`, exit at once, so the rest run in a new process."""
        faulthandler.cancel_dump_traceback_later()
        self.send(Ended(self.worker, result, retire))
        if retire:
            os._exit(1)


def _now() -> float:
    return os.times().elapsed  # Tests fake `time.monotonic`.


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # A test may have closed it.
            stream.flush()
