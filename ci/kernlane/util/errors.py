"""The errors that reach the user as one line."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad arguments or configuration. The message names the cause and the fix."""


class CannotRunError(Exception):
    """The request is fine, but no test can start: the machine is wrong, or the run was cancelled."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The fix for a word that is not among the valid ones."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none to choose from"
