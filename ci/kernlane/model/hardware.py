"""Plain descriptions of hardware, shared by the host and the test side."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    """One card. Any driver query can be unsupported, which leaves its field empty."""

    name: str
    capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    uuid: str = ""
    index: int | None = None  # Its number on its machine, in the order of the bus. A slice has none.
    exclusive: bool = False  # It takes one process at a time.

    @property
    def is_slice(self) -> bool:
        """Whether it is a part of a board that Multi-Instance GPU (MIG) divides."""
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True)
class Health:
    """A card's state at this moment, as far as it reports it."""

    used_bytes: int | None = None
    ecc_errors: int | None = None  # Uncorrected ones, since the driver loaded.


@dataclass(frozen=True)
class Machine:
    architecture: str
    cores: int
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()


def usable_together(gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """Those that one test can use: CUDA gives a process only one slice."""
    return gpus[:1] if gpus and gpus[0].is_slice else gpus


def dotted(capability: tuple[int, int] | None) -> str:
    return f"{capability[0]}.{capability[1]}" if capability else "unknown"
