"""The errors that reach the user as one line."""

import difflib
from collections.abc import Iterable
from typing import ClassVar


class KernlaneError(Exception):
    """The command prints the message, and exits with the class's code."""

    exit_code: ClassVar[int]


class UsageError(KernlaneError):
    """Bad arguments or configuration. The message names the cause and the fix."""

    exit_code = 2


class CannotRunError(KernlaneError):
    """The request is fine, but no test can start: the machine is wrong, or the run was cancelled."""

    exit_code = 3


def suggest(word: str, valid: Iterable[str]) -> str:
    """The fix for a word that is not among the valid ones."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none to choose from"
