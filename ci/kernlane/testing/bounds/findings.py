"""What the check has found, and the places in a kernel's source that it speaks of."""

import inspect
import itertools
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType

_ALLOWANCE = re.compile(r"#\s*kernlane:\s*allow[ -](race|overflow)")


class BoundsError(Exception):
    """A kernel was about to make a bad access."""


# The names of the kernel arguments on which the current test allows races.
racy_arguments: set[str] = set()

# Kept as well as raised, since a test or the code under it may catch the error.
_found: list[str] = []


def found(message: str) -> BoundsError:
    _found.append(message := f"bounds: {message}")
    return BoundsError(message)


def take_findings() -> list[str]:
    """The findings since the last call."""
    findings, _found[:] = list(dict.fromkeys(_found)), []
    return findings


@dataclass(frozen=True)
class Site:
    """An operation in a kernel, or in a function that the kernel calls."""

    file: str
    line: int
    source: str
    allows: frozenset[str]  # What its comments permit.

    def __str__(self) -> str:
        return f"{self.file.removeprefix(f'{Path.cwd()}/')}:{self.line}"


def current_site() -> Site:
    """The innermost operation that is neither Triton's own nor ours."""
    return next(sites_up_to(None))


def sites_up_to(kernel: CodeType | None) -> Iterator[Site]:
    """The current site, and then each call that led there from the kernel."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith(("triton.", "kernlane.testing.")):
            yield _site(frame.f_code, frame.f_code.co_filename, frame.f_lasti)
        if frame.f_code is kernel:
            return


@cache
def _site(code: CodeType, file: str, instruction: int) -> Site:
    """`file` is part of the key because code objects from different files can be equal."""
    first, last, _, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    first = first or code.co_firstlineno
    lines = [linecache.getline(file, number).strip() for number in range(first, (last or first) + 1)]
    above = (linecache.getline(file, number).strip() for number in range(first - 1, 0, -1))
    comments = itertools.takewhile(lambda line: line.startswith("#"), above)
    return Site(file, first, lines[0], frozenset(_ALLOWANCE.findall("\n".join([*comments, *lines]))))
