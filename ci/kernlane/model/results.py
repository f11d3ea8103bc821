"""What became of one test."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import PurePosixPath

from kernlane.model.samples import MeasuredRow

# Names for the faults that belong to no test.
BUILD = "(build)"
COLLECTION = "(collection)"
TEST_PROCESS = "(test process)"
SUITE = "(suite)"


class State(StrEnum):
    """Worst first."""

    CRASHED = "crashed"
    TIMEOUT = "timeout"
    ERROR = "error"
    FAILED = "failed"
    MISSING = "missing"
    FLAKY = "flaky"
    XFAILED = "xfailed"
    SKIPPED = "skipped"
    PASSED = "passed"

    @cached_property
    def rank(self) -> int:
        return list(State).index(self)

    @cached_property
    def is_bad(self) -> bool:
        return self.rank < State.MISSING.rank

    @cached_property
    def is_pass(self) -> bool:
        return self in (State.PASSED, State.FLAKY)

    @property
    def has_cost(self) -> bool:
        """Whether the test ran to its end, so that its time and memory say something."""
        return self not in (State.MISSING, State.CRASHED)

    def or_worse(self, other: "State") -> "State":
        return other if other.rank < self.rank else self


@dataclass(frozen=True)
class CompiledKernel:
    """One launch setting of a kernel, as compiled for a target."""

    name: str
    setting: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    code: str = ""  # A digest of its machine code.


@dataclass(frozen=True, slots=True)
class Result:
    id: str
    state: State
    seconds: float = 0.0
    message: str = ""  # Its first line stands alone.
    output: str = ""
    log: str = ""  # Relative to the shard's folder in a shard, and to the report's in a matrix.
    repro: str = ""  # In a matrix, the command that runs a bad test again.
    reason: str = ""  # In a matrix, why --changed-since ran the test.
    undeclared_skip: bool = False
    out_of_memory: bool = False
    teardown_failed: bool = False
    shared_teardown_failed: bool = False  # Any test that used the fixture may be the cause.
    peak_gpu_bytes: int | None = None
    tolerance_used: float | None = None
    kernels: tuple[CompiledKernel, ...] = ()
    measured: tuple[MeasuredRow, ...] = ()  # Under `kernlane bench`.


def worst_by_id(results: Iterable[Result]) -> dict[str, Result]:
    """One result for each test: of those with the worst state, the first."""
    worst: dict[str, Result] = {}
    for result in results:
        if result.id not in worst or result.state.rank < worst[result.id].state.rank:
            worst[result.id] = result
    return worst


def file_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def holders(test_ids: Iterable[str]) -> set[str]:
    """The files and folders that these tests lie in."""
    files = set(map(file_of, test_ids))
    return files | {str(folder) for file in files for folder in PurePosixPath(file).parents}
