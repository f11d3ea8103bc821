"""Read the stacks in a failure's text: pytest's, Python's, faulthandler's, Java's and Node's."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

# What runs the tests. Its frames bury the test's own.
_HARNESS = (
    r"(?:\b(?:_?pytest|pluggy|xdist|execnet|kernlane/testing|unittest|importlib)/"
    r"|/runpy\.py|<frozen |<string>"
    r"|\b(?:org\.(?:junit|testng|hamcrest|opentest4j|apache\.maven)|junit|(?:sun|java\.lang)\.reflect|jdk)\."
    r"|node_modules/|node:internal)"
)
# With what the code under test is built on. Many different faults are raised at one line of these.
_FOREIGN = re.compile(
    rf"{_HARNESS}|-packages/(?:torch|triton|numpy|hypothesis)/|/python3[\d.]*/(?!\w+-packages/)|^java\."
)
_HARNESS_FRAMES = re.compile(
    rf'((?:^ *File "[^"\n]*{_HARNESS}.*\n?(?: {{4}}.*\n)*'
    rf"|^(?!E )(?=\S)[^:\n]*{_HARNESS}[^:\n]*:\d+: in .*\n(?: {{4}}.*\n)*"
    rf"|^[ \t]*at .*{_HARNESS}.*\n?)+)",
    re.MULTILINE,
)

# Each starts with a newline, which is much quicker to search for than the start of a line.
_PYTEST = re.compile(r"\n(?!E )(?P<path>[^\s:>][^:\n]*\.[a-z]+):(?P<line>\d+)(?:: in (?P<name>\S+)|:|(?!.))")
_PYTHON = re.compile(r'\n[ |]*File "(?P<path>[^"\n]+)", line (?P<line>\d+),? in (?P<name>\S+)')
_JAVA = re.compile(
    r"\n[ \t]*at (?:(?P<name>[^(\n]+?) ?\()?(?P<path>[^()\s]+?):(?P<line>\d+)(?::\d+)?\)?(?!.)"
)
_DEFINITION = re.compile(r"def (\w+)")


class Frame(NamedTuple):
    path: str
    line: str
    function: str
    statement: str = ""

    @property
    def is_foreign(self) -> bool:
        return _is_foreign(self.path) or ("." in self.function and _is_foreign(self.function))


@functools.lru_cache(maxsize=1024)
def _is_foreign(name: str) -> bool:
    return bool(_FOREIGN.search(name))


def frames(text: str) -> Iterator[Frame]:
    """Innermost first."""
    text = f"\n{text}"
    if "most recent call first" in text:
        # The thread that crashed, or else the main one, which comes last.
        start = text.rfind("\nCurrent thread ") + 1 or text.rfind("\nThread 0x") + 1
        found = list(_PYTHON.finditer(text[start:].partition("\n\n")[0] if start else text))
    elif seen := _PYTEST.match(text, text.rfind("\n")) or _PYTEST.search(text):
        return _pytest_frames(text, seen)
    else:
        found = list(_PYTHON.finditer(text))[::-1] or list(_JAVA.finditer(text))
    return (Frame(match["path"], match["line"], match["name"] or "") for match in found)


def _pytest_frames(text: str, first_seen: re.Match[str]) -> Iterator[Frame]:
    """The last line is most often all that is needed, so the rest is read only when asked for."""
    if text.find("\n", first_seen.end()) < 0:
        yield _pytest_frame(text, first_seen)
        text = text[: first_seen.start()]
    yield from (_pytest_frame(text, match) for match in reversed(list(_PYTEST.finditer(text))))


def _pytest_frame(text: str, match: re.Match[str]) -> Frame:
    """A short entry names its function. A long one prints its source above, with `>` at the statement."""
    if match["name"]:
        return Frame(match["path"], match["line"], match["name"], _line_after(text, match.end()))
    start = text.rfind("\n_ _ _", 0, match.start()) + 1
    marked = text.rfind("\n>", start, match.start())
    function = _DEFINITION.search(text, start, max(marked, 0))
    statement = _line_after(text, marked).lstrip("> ") if marked >= 0 else ""
    return Frame(match["path"], match["line"], function[1] if function else "", statement)


def _line_after(text: str, newline: int) -> str:
    return text[newline + 1 : newline + 300].partition("\n")[0].strip()


def split_harness(text: str) -> list[str]:
    """The text in pieces. Every second one is a run of the harness's frames."""
    return _HARNESS_FRAMES.split(text) if "File " in text or ": in " in text or "at " in text else [text]


def without_harness(text: str) -> str:
    return "".join(split_harness(text)[::2])
