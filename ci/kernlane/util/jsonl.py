"""Append-only files of JSON lines, which keep everything written before a kill."""

import json
import os
from pathlib import Path
from typing import Any

from kernlane.util.stamped_files import STAMP, write_text


class Journal:
    """One process calls `start`, and then any number may `append`.

    The object remembers how far it has read, so a reader keeps one and calls `read_new` repeatedly.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def start(self, **header: str) -> None:
        write_text(self.path, json.dumps(STAMP | header) + "\n")

    def append(self, record: dict[str, Any]) -> None:
        """Add a record with one write, so that several processes can share the file."""
        line = json.dumps(record).encode() + b"\n"
        handle = os.open(self.path, os.O_RDWR | os.O_APPEND)
        try:
            torn = os.pread(handle, 1, os.fstat(handle).st_size - 1) != b"\n"
            os.write(handle, b"\n" + line if torn else line)
        finally:
            os.close(handle)

    def read_new(self) -> list[dict[str, Any]]:
        """The whole records added since the last call, beginning with the header."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            *lines, unfinished = file.read().split(b"\n")
            self._offset = file.tell() - len(unfinished)
        return [record for record in _decode_all(list(filter(None, lines))) if isinstance(record, dict)]


def _decode_all(lines: list[bytes]) -> list[object]:
    """In one call, which is several times quicker, unless a line is torn."""
    together = _decode(b"[" + b",".join(lines) + b"]")
    return (
        together if isinstance(together, list) and len(together) == len(lines) else list(map(_decode, lines))
    )


def _decode(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None  # Torn by a kill. The test that it was about counts as missing.
