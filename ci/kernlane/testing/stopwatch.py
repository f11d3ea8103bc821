"""Time a call: by the wall clock, or on a card. Times are microseconds unless their name says not."""

import functools
import math
import statistics
import time
from collections.abc import Callable

from kernlane.model.samples import CallTimes, CardRates, Sample

Call = Callable[[], object]

_SAMPLES, _SAMPLE_SECONDS, _WARM_UP_SAMPLES = 10, 0.005, 3
_MOST_CALLS = 500  # In one sample.
_HOST_CALLS = 25
_FLUSH_BYTES = 256 << 20  # More than any card's L2 cache, and what `triton.testing.do_bench` clears.


class Stopwatch:
    """Takes the wall clock's time. After each sample it idles for `rest` times as long, so a card cools."""

    def __init__(self, rest: float = 0) -> None:
        self._rest = rest

    def samples(self, call: Call) -> tuple[Sample, ...]:
        call()  # It may compile.
        ready, count = self._prepare(call), 1
        for _ in range(_WARM_UP_SAMPLES):
            sample = self._sample(ready, count)
            seconds = max(sample.end - sample.start, 1e-6) / count
            count = min(math.ceil(_SAMPLE_SECONDS / seconds), _MOST_CALLS)
        return tuple(self._sample(ready, count) for _ in range(_SAMPLES))

    def in_full(self, call: Call, new_shape: Callable[[int], Call] | None = None) -> CallTimes:
        return CallTimes(samples=self.samples(call))

    def _sample(self, call: Call, count: int) -> Sample:
        start, times, end = time.time(), self._time(call, count), time.time()
        time.sleep(self._rest * (end - start))
        return Sample(start, end, tuple(times))

    def _prepare(self, call: Call) -> Call:
        return call

    def _time(self, call: Call, count: int) -> list[float]:
        return [_wall_time(call) for _ in range(count)]


class DeviceStopwatch(Stopwatch):
    """Takes the card's time for each call, with the L2 cache flushed before it."""

    def __init__(self, rest: float = 0, *, graph: bool) -> None:
        import torch

        super().__init__(rest)
        self._cuda = torch.cuda
        self._graph = graph
        self._flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def in_full(self, call: Call, new_shape: Callable[[int], Call] | None = None) -> CallTimes:
        return CallTimes(
            samples=self.samples(call),
            host_microseconds=self._host_time(lambda _: call),
            new_shape_host_microseconds=self._host_time(new_shape) if new_shape else None,
            scratch_bytes=self._scratch_bytes(call),
        )

    def _prepare(self, call: Call) -> Call:
        if not self._graph:
            return call
        graph = self._cuda.CUDAGraph()
        try:
            with self._cuda.graph(graph):
                call()
        except RuntimeError as error:
            raise RuntimeError("a CUDA graph cannot capture the call or a peer; pass graph=False") from error
        return graph.replay

    def _time(self, call: Call, count: int) -> list[float]:
        event = functools.partial(self._cuda.Event, enable_timing=True)
        events = [(event(), event()) for _ in range(count)]
        for start, end in events:
            self._flush.zero_()  # It also keeps the card busy while the host launches the call.
            start.record()
            call()
            end.record()
        self._cuda.synchronize()
        return [round(1e3 * start.elapsed_time(end), 3) for start, end in events]

    def _host_time(self, make_call: Callable[[int], Call]) -> float:
        """The median time until an eager call returns, which does not wait for the card."""
        times = [_wall_time(make_call(number)) for number in range(1, _HOST_CALLS + 1)]
        self._cuda.synchronize()
        return statistics.median(times)

    def _scratch_bytes(self, call: Call) -> int:
        """The most memory that a call holds beyond what it returns."""
        device = self._cuda.current_device()
        self._cuda.reset_peak_memory_stats(device)
        result = call()
        scratch = self._cuda.max_memory_allocated(device) - self._cuda.memory_allocated(device)
        del result
        return scratch


@functools.cache
def card_rates(size: int = 8192) -> CardRates:
    """From a copy many times the size of L2, and from a large 16-bit matrix product."""
    import torch

    def median(call: Call) -> float:
        samples = DeviceStopwatch(rest=1, graph=False).samples(call)
        return statistics.median(time for sample in samples for time in sample.microseconds)

    source, target = (torch.randn(1 << 28, device="cuda") for _ in range(2))
    a, b = (torch.randn(size, size, dtype=torch.float16, device="cuda") for _ in range(2))
    copy, product = median(lambda: target.copy_(source)), median(lambda: a @ b)
    return CardRates(2 * source.nbytes / copy, 2 * size**3 / product)


def _wall_time(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
