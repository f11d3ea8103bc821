"""When a card has slowed its clocks, for heat or for power."""

import bisect
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kernlane.model.hardware import Gpu
from kernlane.preflight.nvml import throttle_sensor

_POLL_SECONDS = 0.005


@dataclass
class Throttling:
    """The readings of some cards. They may be read once the watch has ended."""

    times: list[float] = field(default_factory=list)
    throttled: list[bool] = field(default_factory=list)
    is_blind: bool = False

    def happened(self, start: float, end: float) -> bool:
        """The readings on either side count too, since the change may lie anywhere between two."""
        first, last = bisect.bisect_left(self.times, start), bisect.bisect_right(self.times, end)
        return any(self.throttled[max(first - 1, 0) : last + 1])


@contextlib.contextmanager
def watch_throttling(gpus: Sequence[Gpu]) -> Iterator[Throttling]:
    found, done = Throttling(), threading.Event()

    def watch() -> None:
        with throttle_sensor(gpus) as read:
            while not done.wait(_POLL_SECONDS):
                reading = read()
                found.times.append(time.time())
                found.throttled.append(bool(reading))
                found.is_blind |= reading is None

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch) if gpus else None
        try:
            yield found
        finally:
            done.set()
        if watching:
            watching.result()
