"""Standard output that outlasts its reader, as in `kernlane doctor h100 | head -1`."""

import io
import sys
from typing import Any


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def make_stdout_forgiving() -> None:
    """The command then finishes its work, and exits with its own verdict."""
    if (stdout := sys.__stdout__) and sys.stdout is stdout:
        pipe = io.BufferedWriter(_Pipe(stdout.fileno(), "w", closefd=False))
        # A test's name may not fit the locale.
        sys.stdout = io.TextIOWrapper(pipe, stdout.encoding, "backslashreplace", line_buffering=True)
