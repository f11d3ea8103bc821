"""Standard output and error, which a test may replace, close or redirect without harm to the next."""

import contextlib
import io
import os
import sys

_NUMBERS = {"stdout": 1, "stderr": 2}


class Streams:
    """Points both at the log. pytest keeps the streams that the process began with, and tests get others."""

    def __init__(self, log: int) -> None:
        self._log = log
        self._dup2, self._file = os.dup2, io.FileIO  # Tests mock these.
        self._streams: dict[str, io.TextIOWrapper] = {}
        flush()
        for number in _NUMBERS.values():
            os.dup2(log, number)

    def renew(self) -> None:
        """Undo what the last test did to them, as pytest's capture does."""
        for name, number in _NUMBERS.items():
            self._dup2(self._log, number)
            # This comes first, because a test's own wrapper closes our file as it is dropped.
            setattr(sys, name, stream := self._streams.get(name))
            if stream is None or stream.buffer is None or stream.closed or stream.encoding != "utf-8":
                file = self._file(number, "w", closefd=False)
                self._streams[name] = io.TextIOWrapper(file, "utf-8", "replace", write_through=True)
                setattr(sys, name, self._streams[name])


def flush() -> None:
    for name in _NUMBERS:
        with contextlib.suppress(Exception):  # A test may have put anything there, or nothing.
            getattr(sys, name).flush()
