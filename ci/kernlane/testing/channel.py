"""A test process's line to the host: its events, its log, and the timer that ends it if it hangs."""

import faulthandler
import io
import json
import os
import time
from pathlib import Path

import pytest

from kernlane.contract import layout
from kernlane.contract.layout import MAIN, log_path
from kernlane.contract.messages import Began, Ended, Event, encode
from kernlane.model.results import Result
from kernlane.testing.streams import Streams, flush
from kernlane.util.stamped_files import start_log
from kernlane.util.text import excerpt_of, one_line, tail_of

CHANNEL = pytest.StashKey["Channel"]()


class Channel:
    """One for each test process, for as long as that lives.

    `begin` and `end` enclose each test and each import of a file. Between them the timer is armed, and
    `output` gives what has been printed. A process that dies there leaves a beginning with no end,
    from which the host knows what to blame.

    Tests mock files, clocks and `json`, for as long as a whole session. So the channel opens its files and
    takes hold of its functions at the start. In a child that a test forks, it sends nothing and has no timer.
    """

    def __init__(self, folder: Path, worker: str) -> None:
        self.folder = folder
        self.worker = worker
        log = log_path(folder, worker)
        if worker != MAIN:
            start_log(log)
        self._log, self._log_reader = io.FileIO(log, "a"), io.FileIO(log)
        self._events = io.FileIO(folder / layout.EVENTS, "a")
        self._to_json = json.JSONEncoder().encode
        self.now, self.sleep, self.exit = time.monotonic, time.sleep, os._exit
        self._streams: Streams | None = None
        self._offset = 0  # Where in the log the current test's output begins.
        self._deadline: float | None = None
        self.forks = 0  # How many lie between this process and the one that the host knows.
        # A child would inherit the timer's locks without its thread, and wait for that thread forever.
        os.register_at_fork(
            before=faulthandler.cancel_dump_traceback_later,
            after_in_parent=self.arm,
            after_in_child=self._count_fork,
        )

    def send(self, event: Event) -> None:
        """With one write, since all workers share the file. One that was killed may have left half a line."""
        if not self.forks:
            self._events.write(f"\n{self._to_json(encode(event))}\n".encode())

    def capture_output(self) -> None:
        """Send all output straight to the log. pytest's own capture would die with a crashing test."""
        self._streams = Streams(self._log.fileno())

    def write(self, text: str) -> None:
        flush()
        self._log.write(f"{text}\n".encode(errors="backslashreplace"))

    def log_size(self) -> int:
        return self._log_reader.seek(0, io.SEEK_END)

    def output(self) -> str:
        """The head and tail of what was printed since `begin`."""
        flush()
        return excerpt_of(self._log_reader, self._offset)

    def last_words(self) -> str:
        return tail_of(self._log_reader, self._offset)

    def begin(self, item_id: str, limit: float) -> None:
        self.write(f"\n>>> {one_line(item_id)}")
        if self._streams:
            self._streams.renew()
        self._offset = self.log_size()
        self._deadline = self.now() + limit
        self.send(Began(self.worker, item_id, limit, self._offset))
        self.arm()

    def arm(self) -> None:
        """Dump every stack and exit at the deadline. The timer is a C thread, and needs no GIL."""
        if self._deadline is not None and not self.forks:
            remaining = max(self._deadline - self.now(), 0.01)
            faulthandler.dump_traceback_later(remaining, exit=True, file=self._log.fileno())

    def end(self, result: Result | None, *, retire: bool = False) -> None:
        """Report what was begun. With `retire`, exit at once, so the rest run in a new process."""
        self._deadline = None
        faulthandler.cancel_dump_traceback_later()
        self.send(Ended(self.worker, result, retire))
        if retire:
            self.exit(1)

    def _count_fork(self) -> None:
        self.forks += 1
