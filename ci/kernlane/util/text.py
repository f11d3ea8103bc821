"""Small helpers for text that people read."""

import contextlib
import io
import re
import signal
import sys
from pathlib import Path
from typing import BinaryIO

EXCERPT_LIMIT = 8000

# Terminals act on these, and XML or UTF-8 cannot hold them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Colour codes, and the pointers with which Docker and its builder follow an error.
_AFTERTHOUGHTS = re.compile(
    r"\x1b\[[\d;]*m"
    r"|^(?:(?:Run|See) '[^'\n]* --help'|Usage: +docker |View build details:|errors pretty printing).*",
    re.MULTILINE,
)


def printable(text: str) -> str:
    """Spell out control characters, except newline and tab."""
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def say(news: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not cost the run.
        print(f"kernlane: {one_line(news)}", file=sys.stderr, flush=True)


def first_line(text: str, limit: int = 300) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= limit else f"{line[:limit]}..."


def last_line(text: str) -> str:
    """A program's complaint. Of a long one, both ends stay, since a chain of errors ends with its cause."""
    line = _AFTERTHOUGHTS.sub("", text).strip().rpartition("\n")[2].strip()
    return line if len(line) <= 300 else f"{line[:100]} ... {line[-195:]}"


def last_error(output: str) -> str | None:
    """The line that ends the last Python traceback in some output, pytest's included."""
    errors: list[str] = re.findall(r"^(?:E +)?([\w.]+Error: .*)", output, re.MULTILINE)
    return errors[-1] if errors else None


def clip(text: str, limit: int = EXCERPT_LIMIT) -> str:
    """The head and tail of a long text."""
    if len(text) <= limit:
        return text
    return text[: limit // 2] + _gap(len(text) - limit) + text[-limit // 2 :]


def excerpt(log: Path, start: int = 0) -> str:
    with log.open("rb") as file:
        return excerpt_of(file, start)


def excerpt_of(log: BinaryIO, start: int) -> str:
    """The head and tail of a log from byte `start` on, without reading its middle."""
    size = log.seek(0, io.SEEK_END) - start
    log.seek(start)
    if size <= EXCERPT_LIMIT:
        return log.read(EXCERPT_LIMIT).decode(errors="replace").strip()
    head = log.read(EXCERPT_LIMIT // 2)
    log.seek(start + size - EXCERPT_LIMIT // 2)
    tail = log.read(EXCERPT_LIMIT // 2)
    return (head + _gap(size - EXCERPT_LIMIT).encode() + tail).decode(errors="replace").strip()


def tail(log: Path, start: int = 0) -> str:
    with log.open("rb") as file:
        return tail_of(file, start)


def tail_of(log: BinaryIO, start: int) -> str:
    """The last megabyte of a log, from byte `start` at the earliest."""
    log.seek(max(start, log.seek(0, io.SEEK_END) - 2**20))
    return log.read().decode(errors="replace")


def _gap(size: int) -> str:
    return f"\n[... {size:,} more in the log ...]\n"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def fatal_signal(code: int) -> str | None:
    """The signal behind an exit code, in Python's spelling (-11) or a shell's (139)."""
    try:
        return signal.Signals(-code if code < 0 else code - 128).name
    except ValueError:
        return None


def describe_exit(code: int) -> str:
    name = fatal_signal(code)
    return f"was killed by {name}" if name else f"exited with code {code}"
