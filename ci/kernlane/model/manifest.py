"""What is recorded about a shard before its first test starts."""

from dataclasses import dataclass, field

from kernlane.config.request import Kind, Selection
from kernlane.config.targets import Target
from kernlane.model.hardware import Machine
from kernlane.source.snapshot import Source


@dataclass(frozen=True)
class Image:
    name: str  # Its tag is the hash of its inputs.
    id: str  # The engine's. Two builds from the same inputs have different ones.
    base: str | None = None
    registry: str | None = None


@dataclass(frozen=True)
class Manifest:
    run: str  # Also in the journal and the JUnit file, so that neither can come from another run.
    started: str
    column: str
    kind: Kind
    target: Target
    engine: str
    machine: Machine
    versions: dict[str, str]
    source: Source
    selection: Selection
    timeout: float
    sanitize: str | None
    plan_digest: str
    shard: int
    image: Image | None = None
    unpinned: tuple[str, ...] = ()  # The host's versions that are not the stack's.
    root: str | None = None  # Where the project lay, since pytest's arguments may spell that out.
    env: dict[str, str] = field(default_factory=dict)
    passed_env: tuple[str, ...] = ()  # Names only.
    build: str | None = None  # The command.
    variant: str | None = None
    packages: dict[str, str] = field(default_factory=dict)  # All that were installed. Format 1 had none.

    def __post_init__(self) -> None:
        if self.kind is Kind.GPU and not self.machine.gpus:
            raise ValueError("a run on a GPU must name one")


@dataclass(frozen=True)
class Unplanned:
    """Stands for a run until it has a plan, so that one which never gets there hides older results."""

    column: str
    kind: Kind
    problem: str
    shard: int | None  # Without one, the run was of every shard.
    afresh: bool = False  # It had begun to replace the shards there, so they cannot be resumed.
