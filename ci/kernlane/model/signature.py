"""What tells one fault from another: the error, where it was raised, and its words without the numbers."""

import functools
import hashlib
import re
from typing import NamedTuple

from kernlane.model.results import Result, file_of
from kernlane.model.stacks import Frame, frames
from kernlane.util.text import first_line, last_error, last_line

XPASS = "[XPASS(strict)]"  # How pytest fails a test that should have failed, and did not.

# What a run puts before a result's own message.
_NOTES = re.compile(r"(?:(?:known failure|ran out of memory, and was run again).*\n)+")
# First lines in pytest's JUnit that leave the error itself to the traceback.
_WRAPPERS = re.compile(r"collection failure|failed on (?:setup|teardown) with|test \w* ?failure|\w+ = ")
_ERROR_LINES = re.compile(r"(?:\nE(?: .*)?(?!.))+")
_NAMED_ERROR = re.compile(r"[\w.]*(?:Error|Exception)\b")
_CHAIN = re.compile(r"\n[ |]*(?:The above exception was the direct cause|During handling of the above exc)")
_PROCESS_ENDED = re.compile(r"exited with (?:error )?code|was killed by|still running after")
_COMPILER_ERROR = re.compile(r"[\d)]: ((?:fatal )?error: .*)")
_IMPORT = re.compile(r"(?:ModuleNotFound|Import)Error: [^(]*")
_BARE_ASSERT = re.compile(r"(?:AssertionError: )?(assert [^(\[{]*)")
# All that `assert torch.allclose(a, b)` says when it fails.
_MUTE_ASSERT = re.compile(
    r"(?:AssertionError: )?assert (?:False|None|not True|tensor\(False.*\))|AssertionError"
)
# These words fit any fault, so without a stack they say nothing about two test functions.
_VAGUE = re.compile(
    rf"(?i)assert|expected|^\W*(?:test |status )?(?:fail|error|$)\w*$|{_PROCESS_ENDED.pattern}"
)
# The tests of many kernels share such a helper, so the file that calls it says which one was wrong.
_CHECKER = re.compile(r"(?i)_*(?:assert|check|compare|verify|expect)")

_NUMBER = r"-?\d[\d.,]*(?:e[-+]?\d+)?"
_VARYING = re.compile(
    r"(?=[-/\da-fisuECXt])"  # Most places fail here, which is much quicker than trying each kind.
    # An error's own number names the fault, and is kept.
    r"(?:(?P<kept>(?:code|[Ee]rrno|signal|status|CUDA error|Xid)[ :=]+-?\d+(?![\d.]\d))"
    r"|/tmp/[^\s'\"]+|0x[\da-fA-F]+|\b(?=[a-f-]*\d)[\da-f][\da-f-]{7,}\b"
    r"|\b(?:torch\.)?(?:b?float|u?int|fp|bf)\d\w*"
    rf"|{_NUMBER}(?: ?(?:[KMG]i?B|bytes)\b)?)"
)
# An array of any length and depth, once each of its numbers is a `#`.
_ARRAY = re.compile(r"[ ([{]*#(?:[ #,()[\]{}]|\.\.\.)*")
_QUOTED = re.compile(r"'[^']*'")


class Signature(NamedTuple):
    headline: str  # As this result spells it, or the statement of an `assert` that gives no reason.
    place: str  # FILE:LINE, where that is known.
    key: tuple[str, ...]  # The same for all results of one cause. Its last part is the line.
    detail: str = ""  # What the key has of the error, beyond its headline.

    @property
    def lasting(self) -> str:
        """The same in a later run, where the line may have moved."""
        return XPASS if self.headline.startswith(XPASS) else _digest(self.key[:-1])


def signature(result: Result) -> Signature:
    headline, text = _error(result)
    if headline.startswith(XPASS):
        return Signature(headline, "", (headline, result.id.partition("[")[0], ""))
    if missing_import := _IMPORT.match(headline):  # One fault, however many files meet it.
        return Signature(headline, "", (missing_import[0], ""))
    bare, detail = _BARE_ASSERT.match(headline), _detail(headline, text)
    words = _words(headline) + _words(detail).strip("#")
    if not (frame := _origin(text)):
        scope = result.id.partition("[")[0] if _VAGUE.search(headline) else ""
        return Signature(headline, "", (words, scope, ""), detail)
    path = _portable(frame.path, file_of(result.id))
    place = f"{path}:{frame.line}"
    if "still running after" in headline:  # A busy loop is caught at any of its lines.
        return Signature(headline, place, (words, path, frame.function))
    statement = _without_numbers(frame.statement) if bare else ""
    is_shared = (bare or "Assert" in headline) and _CHECKER.match(frame.function)
    caller = _caller(text, file_of(result.id)) if is_shared else ""
    if frame.statement.startswith("assert ") and _MUTE_ASSERT.fullmatch(headline):
        headline = frame.statement
    return Signature(headline, place, (words, path, frame.function, statement, caller, frame.line), detail)


def _error(result: Result) -> tuple[str, str]:
    """The line that names the error, and the text that may hold its stack."""
    notes = _NOTES.match(result.message)
    text = result.message[notes.end() :] if notes else result.message
    headline = first_line(text).rstrip()
    if _PROCESS_ENDED.search(headline):
        last_words = "exited" in headline and _last_words(result.output)
        headline = f"{headline}: {first_line(last_words)}" if last_words else headline
        return headline, text if "most recent call" in text else result.output
    if (headline.endswith(":") or _WRAPPERS.match(headline)) and (lines := _error_lines(text)):
        if not headline.endswith(":"):
            headline = first_line(next(filter(_NAMED_ERROR.match, lines), lines[0]))
        headline = _with_reason(headline, lines)
    return headline or result.state, text


def _error_lines(text: str) -> list[str]:
    """Those of the last error that pytest has marked with `E`."""
    block = "".join(_ERROR_LINES.findall(text)[-1:])
    return [line for line in (line[1:].strip() for line in block.split("\n")) if line]


def _with_reason(headline: str, lines: list[str]) -> str:
    """NumPy gives its reason on the second line, and Triton's compiler on the last."""
    if not headline.endswith(":") or len(lines) < 2:
        return headline
    return f"{headline} {first_line(lines[-1 if ' ' in headline else 1])}"


def _detail(headline: str, text: str) -> str:
    """Different faults can begin alike, so this is the error that led to it, or else its second line."""
    if chain := "above exception" in text and _CHAIN.search(text):
        lines = _error_lines(text[: chain.start()]) or [last_line(text[: chain.start()])]
        return _with_reason(first_line(lines[0]), lines)
    if headline.startswith(("assert ", "AssertionError")):
        return ""  # Only the values follow.
    return first_line("".join(_error_lines(text)[1:2]))


def _words(line: str) -> str:
    """A bare assert's words are only the values that pytest found."""
    bare = _BARE_ASSERT.match(line)
    return _without_numbers(_QUOTED.sub("''", bare[1]) if bare else line)


def _last_words(output: str) -> str | None:
    """A compiler's first error says more than the exception that reports it."""
    compiler = _COMPILER_ERROR.search(output)
    return compiler[1] if compiler else last_error(output)


def _origin(text: str) -> Frame | None:
    """The innermost frame in the project's own code, or else the innermost of all."""
    return next((frame for frame in frames(text) if not frame.is_foreign), None) or next(frames(text), None)


def _caller(text: str, test_file: str) -> str:
    own = (frame for frame in frames(text) if not (frame.is_foreign or _CHECKER.match(frame.function)))
    return next((_portable(frame.path, test_file) for frame in own), test_file)


def _portable(path: str, test_file: str) -> str:
    """Each machine has the project and its packages in another place."""
    if path.endswith(f"/{test_file}"):
        return test_file
    if "-packages/" in path:
        return path.rpartition("-packages/")[2]
    return "/".join(path.split("/")[-2:]).lstrip("/") if path.startswith(("/", "../")) else path


@functools.lru_cache(maxsize=1024)
def _without_numbers(text: str) -> str:
    return _ARRAY.sub("#", _VARYING.sub(lambda match: match["kept"] or "#", text))


@functools.lru_cache(maxsize=1024)
def _digest(key: tuple[str, ...]) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:12]
