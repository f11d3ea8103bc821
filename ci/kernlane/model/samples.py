"""What the `bench` fixture measured in one process. Times are microseconds unless their name says not."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sample:
    """Calls that were timed back to back. It is dropped whole if the card throttled meanwhile."""

    start: float  # In seconds since the epoch, which the host and a container agree on.
    end: float
    microseconds: tuple[float, ...]  # Of each call.


@dataclass(frozen=True)
class CallTimes:
    """Each stage of a benchmark fills in only its own part."""

    first_call_seconds: float | None = None
    samples: tuple[Sample, ...] = ()
    host_microseconds: float | None = None
    new_shape_host_microseconds: float | None = None
    scratch_bytes: int | None = None


@dataclass(frozen=True)
class CardRates:
    bytes_per_microsecond: float
    flops_per_microsecond: float

    def floor(self, bytes_moved: int, flops: int) -> float:
        return max(bytes_moved / self.bytes_per_microsecond, flops / self.flops_per_microsecond)


@dataclass(frozen=True)
class MeasuredRow:
    name: str
    ours: CallTimes = CallTimes()
    peers: dict[str, CallTimes] = field(default_factory=dict)
    broken_peers: dict[str, str] = field(default_factory=dict)  # What each raised.
    bytes_moved: int = 0
    flops: int = 0
    mean: bool = False  # Its time is the mean of its calls, and not their median.
    rates: CardRates | None = None
