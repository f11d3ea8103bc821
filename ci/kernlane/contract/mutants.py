"""What host and test side agree on under `kernlane mutate`: blocks of device code, and trials of mutants."""

import ast
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import PurePath


@dataclass(frozen=True)
class Patch:
    """Other lines for a file, as many as they replace."""

    file: str
    start: int  # Counted from 1.
    text: str


@dataclass(frozen=True)
class Trial:
    """Run these tests in a new process, in this order, until one fails."""

    tests: tuple[str, ...]
    processor_seconds: tuple[float, ...]  # For each test. One that takes more is killed by SIGPROF.
    patch: Patch | None = None


class Ending(IntEnum):
    """The exit code of a trial's process. Any other means that it died."""

    PASSED = 70
    FAILED = 71
    DOES_NOT_COMPILE = 72
    PATCH_UNUSED = 73  # The tests passed, and Triton never asked for the file's source.


def block_starts(function: ast.FunctionDef) -> Iterator[tuple[list[ast.stmt], int]]:
    """A block is a series of statements that all run if its first does. Each is a list, and a place in it."""
    for node in ast.walk(function):
        for statements in (getattr(node, name, None) for name in ("body", "orelse")):
            for place in range(len(statements)) if isinstance(statements, list) else ():
                assert statements is not None
                if place == 0 or hasattr(statements[place - 1], "body"):
                    yield statements, place


def block_units(file: str, function: ast.FunctionDef) -> list[str]:
    """Each block's name in a dependency record. It outlasts a move of the function, and an install."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    names = sorted(node.id for node in nodes if isinstance(node, ast.Name))
    digest = hashlib.sha256(" ".join([PurePath(file).name, function.name, *names]).encode()).hexdigest()
    return [f"(block {digest[:8]}.{number})" for number, _ in enumerate(block_starts(function))]
