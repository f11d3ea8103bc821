"""A mutant, and what became of it."""

from dataclasses import dataclass
from enum import StrEnum

from kernlane.contract.mutants import Patch


class Fate(StrEnum):
    SURVIVED = "survived"
    UNREACHED = "unreached"
    ACCEPTED = "accepted"
    CAUGHT = "caught"
    NOT_COMPILED = "not compiled"  # It is not counted.


@dataclass(frozen=True)
class Mutant:
    id: str  # It lasts for as long as its file's path, its function's name and its own code do.
    file: str
    function: str
    line: int
    kind: str
    change: str
    before: str  # Whole lines, from `line` on.
    after: str  # As many lines.
    block: str  # The unit that a test uses if the interpreter reaches the line.
    needs_card: bool = False

    @property
    def lines(self) -> range:
        return range(self.line, self.line + self.before.count("\n") + 1)

    @property
    def patch(self) -> Patch:
        return Patch(self.file, self.line, self.after)


@dataclass(frozen=True)
class Outcome:
    state: Fate
    reason: str = ""  # The failure that caught it, or else why it has this state.
    test: str = ""  # The one that caught it.
    tests_run: int = 0
    seconds: float = 0.0
