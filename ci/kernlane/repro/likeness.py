"""Whether a replay failed as the run did. All pure."""

import re
from dataclasses import dataclass

from kernlane.model.results import Result, State
from kernlane.util.text import first_line

# These differ between any two processes: addresses, and the folders above a file.
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|(?<![\w.])(?:\.\.)?/[^\s'\"]*/|\S*\.\.\.\S*")
_EXCEPTION = re.compile(r"[\w.]+(?=: |$)")


@dataclass(frozen=True)
class Departure:
    then: str
    now: str
    is_other_kind: bool  # Another state or exception, and not only other values.

    def __str__(self) -> str:
        return f"it fails differently here: in the run, {self.then}; here, {self.now}"


def departure(then: Result, now: Result) -> Departure | None:
    """Nothing if the two are the same failure, or if either is no failure."""
    if not (then.state.is_bad and (now.state.is_bad or now.state is State.MISSING)):
        return None
    # A run may have put notes above the failure's own line.
    lines = then.message.partition("\n\n")[0].splitlines() or [""]
    line = now.message.partition("\n")[0]
    if then.state is now.state and (now.state is State.TIMEOUT or _plain(line) in map(_plain, lines)):
        return None
    is_same_kind = then.state is now.state and _exception(line) in map(_exception, lines)
    return Departure(_described(then), _described(now), not is_same_kind)


def _plain(line: str) -> str:
    return _INCIDENTAL.sub("", line.removeprefix("AssertionError: "))


def _exception(line: str) -> str:
    found = _EXCEPTION.match(line)
    return "AssertionError" if line.startswith("assert ") else found[0] if found else ""


def _described(result: Result) -> str:
    return f"{result.state} ({first_line(result.message, 200)})" if result.message else result.state
