"""How a matrix differs from the runs before it, or from the revision that it was compared with."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from kernlane.model.results import State


class Trend(StrEnum):
    """Most urgent first."""

    NEWLY_FAILING = "newly failing"
    SLOWER = "slower"
    NEW_SPILLS = "new spills"
    SURVIVORS = "surviving mutants"
    STILL_FAILING = "still failing"
    VANISHED = "vanished"
    FLAKY = "flaky lately"
    DRIFTING = "drifting"
    FIXED = "fixed"


@dataclass(frozen=True)
class Change:
    trend: Trend
    where: str  # A column, or a benchmark's card.
    subject: str  # A test's id, a benchmark's row or a kernel.
    detail: str
    is_bad: bool = False  # Whether it turns the verdict red by itself.


@dataclass(frozen=True)
class PastRun:
    time: str
    revision: str  # As the report shows it. An imported file has none.
    commit: str

    def __str__(self) -> str:
        return f"{self.time} at {self.revision}" if self.revision else self.time


@dataclass(frozen=True)
class Onset:
    """Since when a test has been bad."""

    is_new: bool  # It was not bad, or not for this cause, when it last ran.
    first_bad: PastRun  # The first run with this cause.
    last_good: PastRun | None
    had_other_cause: bool = False  # Between those two runs.

    @property
    def blame(self) -> str:
        """The first bad run's commit is only the last of the suspects, so it is never named alone."""
        good, bad = self.last_good, self.first_bad
        if not (good and good.revision and bad.revision):
            return ""
        if good.revision == bad.revision:
            return "the source was the same, so no commit is to blame"
        if good.commit == bad.commit or not (good.commit and bad.commit):
            return "it broke with changes that were not committed"
        return f"it broke between these commits: {good.commit[:8]}..{bad.commit[:8]}"


@dataclass(frozen=True)
class ColumnPast:
    """A column's recent runs, oldest first, and ending with this one."""

    runs: tuple[PastRun, ...]
    states: tuple[Mapping[str, State], ...]
    onsets: Mapping[str, Onset]  # Of each bad test.


@dataclass(frozen=True)
class RowPast:
    """A benchmark row's recent times in microseconds, oldest first, and ending with this run's."""

    times: tuple[float, ...]
    usual: float | None = None  # Without an earlier run, there is none.
    noise: float | None = None  # Without it, the row is not judged.
    is_slower: bool = False
