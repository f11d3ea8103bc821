"""Everything that passes between the host and the test side: a job goes in, and events come out.

Each start of pytest has a folder of its own, holding the job, the events and one log per worker.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from kernlane.config.targets import Target
from kernlane.contract import layout
from kernlane.contract.registration import Runner
from kernlane.model.hardware import Gpu
from kernlane.model.plan import Case
from kernlane.model.results import Result
from kernlane.util.typed_data import parse, plain

# The variable that names a compile check's job, which is needed before pytest has read its arguments.
COMPILE_JOB = "KERNLANE_COMPILE_JOB"


class BenchStage(StrEnum):
    CHECK = "check"  # Call everything once, so that it compiles, and check our result.
    MEASURE = "measure"  # Take every figure of each row.
    COMPARE = "compare"  # Take only our time.


@dataclass(frozen=True)
class BenchJob:
    """What the `bench` fixture is to do."""

    stage: BenchStage
    peers: bool
    rests: dict[str, float] = field(default_factory=dict)  # By case: its idle time over its busy time.


@dataclass(frozen=True)
class Job:
    runner: Runner
    gpus: tuple[Gpu, ...]
    seed: int
    timeout: float
    startup_timeout: float
    nan_fill: bool
    scripts: tuple[str, ...]
    scripts_only: bool
    sanitize: str | None = None  # A tool of compute-sanitizer.
    check_bounds: bool = False
    compile_for: Target | None = None
    cases: tuple[Case, ...] | None = None  # What to run. Without it, the job is to collect.
    workers: int = 1
    in_order: bool = False  # Run the cases in the order given, and not in that of collection.
    shared_gib: int = 0
    excluded: tuple[str, ...] = ()  # Files and classes that must not be collected again.
    isolate: str = "none"
    bench: BenchJob | None = None
    checkout: str | None = None  # Of a later revision, from which nothing may be imported.

    @property
    def solo(self) -> bool:
        """Whether pytest runs the cases in its own process, and not in xdist's workers."""
        if self.bench and self.bench.stage is not BenchStage.CHECK:
            return True
        return bool(self.sanitize) or self.isolate != "none" or any(gpu.exclusive for gpu in self.gpus)


@dataclass(frozen=True)
class Environment:
    """What the probe found where the tests will run."""

    versions: dict[str, str]
    gpus: tuple[Gpu, ...] | None = None  # As torch sees them, if it was asked.
    packages: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Began:
    """A worker began a test, or began to import a file."""

    worker: str
    id: str
    limit: float
    log_offset: int


@dataclass(frozen=True)
class Building:
    """A worker began to set up a fixture that these tests share. Without one, it is done with that."""

    worker: str
    fixture: str = ""
    users: tuple[str, ...] = ()
    teardown: bool = False  # It began to tear the fixture down instead.


@dataclass(frozen=True)
class Ended:
    worker: str
    result: Result | None = None  # A file that imports well has none.
    retiring: bool = False  # The worker is about to exit on purpose.


@dataclass(frozen=True)
class Exited:
    worker: str
    code: int
    finished: bool  # It had left its test loop in good order.


@dataclass(frozen=True)
class Collected:
    cases: tuple[Case, ...]
    stages: tuple[str, ...]


@dataclass(frozen=True)
class Refused:
    """The user's arguments, registrations or parameters are wrong."""

    message: str


@dataclass(frozen=True)
class Finished:
    """The pytest session ended."""

    gave_up: bool  # As `-x` or `--maxfail` asked.
    maxfail: int = 0


Event = Began | Building | Ended | Exited | Collected | Refused | Finished
_EVENTS: dict[str, type[Event]] = {kind.__name__: kind for kind in Event.__args__}


def encode(event: Event) -> dict[str, Any]:
    if isinstance(event, Ended) and event.result:
        # Most of a result's fields have their defaults, which both sides would spend time on.
        return encode(Ended(event.worker, None, event.retiring)) | {"result": plain(event.result)}
    return {"event": type(event).__name__} | plain(event)


def decode(records: list[dict[str, Any]]) -> list[Event]:
    return [parse(_EVENTS[record["event"]], record, layout.EVENTS) for record in records if "event" in record]
