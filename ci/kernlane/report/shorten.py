"""Text of any length, cut to fit a report."""

from kernlane.util.text import one_line

NAME_LIMIT = 400


def shown(text: str, limit: int = NAME_LIMIT) -> str:
    """On one line, and without its middle if it is long."""
    return text if len(text) <= limit and text.isprintable() else one_line(ends(text, limit, " … "))


def ends(text: str, limit: int, gap: str) -> str:
    return text if len(text) <= limit else text[: limit // 2] + gap + text[-limit // 2 :]
