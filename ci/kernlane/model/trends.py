"""How a matrix differs from the runs before it."""

from dataclasses import dataclass
from enum import StrEnum


class Trend(StrEnum):
    """Most urgent first."""

    NEWLY_FAILING = "newly failing"
    SLOWER = "slower"
    STILL_FAILING = "still failing"
    VANISHED = "vanished"
    FLAKY = "flaky lately"
    DRIFTING = "drifting"
    FIXED = "fixed"


@dataclass(frozen=True)
class Change:
    trend: Trend
    where: str  # A column, or a benchmark's card.
    subject: str  # A test's id, or a benchmark's row.
    detail: str
    is_bad: bool = False  # Whether it turns the verdict red by itself.
