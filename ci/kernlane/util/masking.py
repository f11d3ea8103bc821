"""Keep the values of some environment variables out of text and files."""

import json
import mmap
import os
import re
import select
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

# Hiding anything shorter, such as `1` or `INFO`, would garble every log.
_SHORTEST, _SHORTEST_CREDENTIAL = 8, 4
_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|KEY|AUTH|PAT)(_|$)", re.IGNORECASE
)

# For a supervisor, as JSON: the variables' names, a folder, and patterns for the files in it.
ORDER = "KERNLANE_MASK"


class Mask:
    """Overwrites each value with as many asterisks, so that offsets into a log stay right.

    Of a variable that is named like a credential, any 8 characters in a row are hidden too, because pytest
    shortens a long value to its two ends.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._pieces = {name: _pieces(name, os.environ[name]) for name in names if name in os.environ}
        self._all = {piece for pieces in self._pieces.values() for piece in pieces}

    def found_in(self, text: str) -> str | None:
        """The name of a variable whose whole value is in the text."""
        return next(
            (name for name, pieces in self._pieces.items() if pieces and os.environ[name] in text), None
        )

    def text(self, text: str) -> str:
        if not self._all:
            return text
        data = bytearray(text.encode(errors="surrogatepass"))
        self._overwrite(data, 0)
        return data.decode(errors="replace")

    def file(self, path: Path) -> None:
        """In place, since others may hold it open. Its first line is our stamp, and stays."""
        if self._all and path.is_file() and path.stat().st_size:
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
                self._overwrite(data, data.find(b"\n") + 1)

    def files(self, folder: Path, patterns: Iterable[str]) -> None:
        for path in {path for pattern in patterns for path in folder.glob(pattern)}:
            self.file(path)

    def _overwrite(self, data: bytearray | mmap.mmap, start: int) -> None:
        # Pieces overlap, so all are found before any is overwritten.
        for at, size in [(at, len(piece)) for piece in self._all for at in _find_all(data, piece, start)]:
            data[at : at + size] = b"*" * size


def mask_after_kill() -> None:
    """For a supervisor whose command has ended. If its standard input is closed, the host may be dead."""
    if ORDER in os.environ and select.select([sys.stdin], [], [], 0)[0]:
        names, folder, patterns = json.loads(os.environ[ORDER])
        Mask(names).files(Path(folder), patterns)


def _pieces(name: str, value: str) -> set[bytes]:
    """Each line of the value, as it is and as Python and JSON quote it."""
    credential = bool(_CREDENTIAL.search(name))
    lines = {line.strip() for line in value.splitlines()}
    lines = {line for line in lines if len(line) >= (_SHORTEST_CREDENTIAL if credential else _SHORTEST)}
    if credential:
        lines |= {line[at : at + _SHORTEST] for line in lines for at in range(len(line) - _SHORTEST + 1)}
    lines |= {repr(line)[1:-1] for line in lines}
    return {os.fsencode(spelling) for line in lines for spelling in (line, json.dumps(line)[1:-1])}


def _find_all(data: bytearray | mmap.mmap, piece: bytes, start: int) -> Iterator[int]:
    while (at := data.find(piece, start)) >= 0:
        yield at
        start = at + 1
