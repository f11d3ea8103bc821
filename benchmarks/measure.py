"""Measure rows, each in its own process: they compile side by side, then take turns on the GPU."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from threading import Barrier, Lock

import torch

from . import timing
from .case import Row


@dataclass(frozen=True)
class Timings:
    microseconds: float
    noise_microseconds: float
    host_microseconds: float
    new_shape_host_microseconds: float
    first_call_seconds: float
    scratch_bytes: int


@dataclass(frozen=True)
class Result:
    name: str
    bytes_moved: int
    flops: int
    ours: Timings
    peers: dict[str, Timings]


@dataclass(frozen=True)
class Failure:
    name: str
    error: str


def measure_rows(rows: Sequence[Row], jobs: int, with_peers: bool) -> Iterator[Result | Failure]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        for first in range(0, len(rows), jobs):
            wave = rows[first : first + jobs]
            compiled, turn = manager.Barrier(len(wave)), manager.Lock()
            with ProcessPoolExecutor(len(wave), context) as pool:
                futures = [pool.submit(_measure, row, with_peers, compiled, turn) for row in wave]
                for row, future in zip(wave, futures, strict=True):
                    error = future.exception()
                    yield Failure(row.name, f"{type(error).__name__}: {error}") if error else future.result()


def _measure(row: Row, with_peers: bool, compiled: Barrier, turn: Lock) -> Result:
    with tempfile.TemporaryDirectory() as empty_cache:
        try:
            os.environ["TRITON_CACHE_DIR"] = empty_cache  # so that a first call really is one
            os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"  # or FLA hands calls to other libraries
            torch.manual_seed(0)
            case = row.build()
            peers = case.peers if with_peers else {}
            calls = [case.ours, *peers.values()]
            first_calls = [timing.first_call_seconds(call) for call in calls]
        finally:
            compiled.wait()
        with turn:
            try:
                case.check()
                ours, *others = map(_time, calls, first_calls)
                if case.shortened:
                    ours = replace(
                        ours, new_shape_host_microseconds=timing.new_length_host_time(case.shortened)
                    )
            finally:
                torch.cuda.empty_cache()
    return Result(row.name, case.bytes_moved, case.flops, ours, dict(zip(peers, others, strict=True)))


def _time(call: timing.Call, first_call: float) -> Timings:
    host_times = timing.host_time(call), timing.host_time(call, new_shape=True)
    return Timings(*timing.replay_time(call), *host_times, first_call, timing.scratch_bytes(call))
