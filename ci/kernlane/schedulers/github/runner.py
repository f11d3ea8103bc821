"""Talking to GitHub's runner, which reads the log for commands and names files to append to."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from kernlane.util.errors import UsageError
from kernlane.util.text import one_line, printable

# A command is a line that begins with `::`, or holds `##[` anywhere. The runner's search for these is not
# an ordinal one, so characters without width must not hide them.
_LINE_COMMAND = re.compile(r"^(?=[^!-~\n]*:[^ -~\n]*:)", re.MULTILINE)
_INLINE_COMMAND = re.compile(r"#[^ -~\n]*#(?=[^ -~\n]*\[)")


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # Within the quotes of a printed repro command, '' changes nothing.
        self._stream.write(_LINE_COMMAND.sub("| ", _INLINE_COMMAND.sub(r"\g<0>''", text)))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def guarded_log() -> Iterator[None]:
    """Under GitHub Actions, keep all that is printed from being read as a command."""
    with contextlib.ExitStack() as stack:
        if os.environ.get("GITHUB_ACTIONS"):
            stack.enter_context(contextlib.redirect_stdout(_Guarded(sys.stdout)))
            stack.enter_context(contextlib.redirect_stderr(_Guarded(sys.stderr)))
        yield


def issue_command(name: str, properties: Mapping[str, str], message: str) -> None:
    listed = ",".join(f"{key}={_escaped(one_line(value), '%:,')}" for key, value in properties.items())
    message = _escaped(printable(message), "%\n")
    sys.stdout.flush()
    sys.stdout.buffer.write(f"::{name} {listed}::{message}\n".encode())  # Beneath the guard.
    sys.stdout.buffer.flush()


def _escaped(text: str, special: str) -> str:
    return text.translate({ord(character): f"%{ord(character):02X}" for character in special})


def set_outputs(values: Mapping[str, str]) -> None:
    _append("GITHUB_OUTPUT", "".join(f"{name}={value}\n" for name, value in values.items()))


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def _append(variable: str, text: str) -> None:
    if not (path := os.environ.get(variable)):
        raise UsageError(f"--github is for a step of a workflow, and {variable} is not set; leave it out")
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(text)


def unsuccessful_jobs() -> dict[str, str]:
    """How each job ended that this one needs and that neither succeeded nor was skipped."""
    try:
        ends = {
            job: need["result"] for job, need in json.loads(os.environ.get("KERNLANE_NEEDS", "{}")).items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError("KERNLANE_NEEDS is not the needs context; set it to toJSON(needs)") from None
    return {job: end for job, end in ends.items() if end not in ("success", "skipped")}
