"""The measurements. All times are in microseconds unless their name says otherwise."""

import statistics
import time
from collections.abc import Callable

import torch
from triton.testing import do_bench

from kernlane_kernels._common.runtime.replay import RECORDS

from .case import DEVICE

Call = Callable[[], object]


def replay_time(call: Call) -> tuple[float, float]:
    """Median and scatter of a CUDA-graph replay, with L2 flushed before each: the device's time alone."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    # Normal noise has these quantiles one standard deviation from its median.
    low, median, high = do_bench(graph.replay, quantiles=[0.16, 0.5, 0.84])
    return 1e3 * median, 1e3 * (high - low) / 2


def host_time(call: Call, new_shape: bool = False, repeats: int = 25) -> float:
    """The median time until an eager call returns, which does not wait for the device."""
    times = []
    for _ in range(repeats):
        if new_shape:
            RECORDS.clear()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(times)


def new_length_host_time(shortened: Callable[[int], Call], repeats: int = 25) -> float:
    """The same for calls that each have a length never seen before, as a server's prefills do."""
    calls = iter([shortened(fewer) for fewer in range(1, repeats + 1)])
    return host_time(lambda: next(calls)(), repeats=repeats)


def first_call_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def scratch_bytes(call: Call) -> int:
    """The most memory that a call holds beyond what it returns."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return scratch


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per microsecond, by a copy many times the size of L2."""
    source = torch.randn(1 << 28, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / (1e3 * float(do_bench(lambda: target.copy_(source), return_mode="median")))


def product_rate(size: int = 8192) -> float:
    """Floating-point operations per microsecond, of a large bf16 matrix product."""
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=DEVICE)
    return 2 * size**3 / (1e3 * float(do_bench(lambda: a @ b, return_mode="median")))
