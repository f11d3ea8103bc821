"""What a test process saw each test use. It appends a `Trace` to its attempt's file as each test ends.

What a test can depend on is a **unit**, named by a path from the project's root:

    pkg/ops.py::scale         a top-level function, class, constant or import, with all that is inside it
    pkg/ops.py::(body)        the rest of that file, which runs when it is imported
    pkg/ops.py::scale (head)  a function's signature, decorators and docstring, which can be read with no call
    data/table.json           a file that was read
    data/                     a folder that was listed
"""

from dataclasses import dataclass, field

BODY = "(body)"
# These stand for several of a file's definitions.
ALL = "(all)"
VALUES = "(values)"  # Its constants, classes and heads, which can be used without any call.
HELPERS = "(helpers)"  # Of a file of tests, all but the tests.

SESSION = "(session)"  # What ran outside any test or import. Every test depends on it.
PROCESS = "(process)"  # Code ran unseen, in another process or from a string. It may have used anything.


def unit(file: str, name: str) -> str:
    return f"{file}::{name}"


def head(function: str) -> str:
    return f"{function} (head)"


def fixture_unit(name: str) -> str:
    return f"(fixture {name})"


@dataclass(frozen=True)
class Trace:
    """Apart from `uses`, it holds only what this process has not yet reported."""

    test: str
    uses: tuple[str, ...] = ()
    # From a unit that keeps results, such as a cache or a shared fixture, to what it used to make them.
    links: dict[str, tuple[str, ...]] = field(default_factory=dict)
    watched: tuple[str, ...] = ()  # Python files that were loaded with a probe in each function.
    unwatched: tuple[str, ...] = ()  # Those that were loaded without, as pytest loads a conftest.py.
    packages: tuple[str, ...] = ()  # Top-level modules that were imported from outside the project.
