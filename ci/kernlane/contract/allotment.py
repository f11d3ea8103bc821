"""Divide a machine's GPUs, memory and cores among shards and workers. All pure."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from kernlane.model.hardware import GIB, Gpu, Machine
from kernlane.model.plan import Case

# What every worker may hold on the card without asking: its CUDA context and a small test's tensors.
WORKER_BYTES = GIB
_USABLE_SHARE = 0.9
_MAX_WORKERS = 16
_SLOW_SECONDS = 5


@dataclass(frozen=True)
class Lane:
    """A part of the machine that no other lane uses."""

    gpus: tuple[Gpu, ...]
    workers: int
    threads: int  # For each worker.
    shared_gib: int  # GPU memory that large tests take turns in, or 0 where none is counted.


def divide_machine(machine: Machine, cases: Sequence[Case], shards: int, workers: int | None) -> list[Lane]:
    """As many lanes as there are shards and GPUs for, each with the GPUs that the widest test needs."""
    width = lane_width(cases)
    count = max(1, min(shards, len(machine.gpus) // width))
    cores = max(1, machine.cores // count)
    # On a large machine, leave a core to the host and xdist's controller.
    limit = workers or min(_MAX_WORKERS, cores - 1 if cores > 4 else cores)
    return [_lane(machine.gpus[index * width :][:width], cases, cores, limit) for index in range(count)]


def lane_width(cases: Sequence[Case]) -> int:
    return max((case.gpus for case in cases), default=1)


def _lane(gpus: tuple[Gpu, ...], cases: Sequence[Case], cores: int, workers: int) -> Lane:
    shared_gib = 0
    if any(gpu.exclusive for gpu in gpus):
        workers = 1
    if cases and gpus and gpus[0].memory_bytes:
        usable = int(gpus[0].memory_bytes * _USABLE_SHARE)
        # Fit the typical test, and keep at least half of the card for the large ones.
        typical = statistics.median_low(case.gpu_bytes for case in cases)
        workers = max(1, min(workers, usable // (WORKER_BYTES + max(typical, WORKER_BYTES))))
        shared_gib = max(1, (usable - workers * WORKER_BYTES) // GIB)
    return Lane(gpus, workers, max(1, cores // workers), shared_gib)


def is_large(case: Case) -> bool:
    return case.gpu_bytes > WORKER_BYTES // 2


def queue_order(cases: Sequence[Case], workers: int) -> list[Case]:
    """Order cases for xdist, which cuts the list into one block for each worker, the shorter blocks first.

    Slow cases head the blocks, so none is left for last. Large cases stay together at the front, where
    they run beside the small ones and seldom wait for each other.
    """
    if workers == 1:
        return list(cases)
    slow = sorted((case for case in cases if case.seconds >= _SLOW_SECONDS), key=lambda case: -case.seconds)
    rest = sorted((case for case in cases if case.seconds < _SLOW_SECONDS), key=lambda c: not is_large(c))
    ordered: list[Case] = []
    for left in range(workers, 0, -1):
        size = (len(cases) - len(ordered)) // left
        head = slow[left - 1 :: workers]
        filling = max(0, size - len(head))
        ordered += head + rest[:filling]
        rest = rest[filling:]
    return ordered + rest
