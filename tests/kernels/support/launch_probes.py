"""Ways to watch a function of tensors run on a GPU."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import triton

from kernlane_kernels._common.runtime.replay import Record


def replayed(function, captured, later):
    """The result of a CUDA graph captured on one set of tensors, once they hold the values of another."""
    function(*captured)  # Compiling is not allowed during capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*captured)
    for tensor, values in zip(captured, later, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.cuda.synchronize()  # The graph's scratch memory goes when the graph does.
    return result


def graph_of(step):
    """A function that replays `step` as a CUDA graph, and returns its result. `step` runs once first.

    With no GPU it is `step` itself, which likewise reads the same tensors each time.
    """
    step()  # Compiling is not allowed during capture.
    if not torch.cuda.is_available():
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay():
        graph.replay()
        return result

    return replay


@contextmanager
def syncs_forbidden():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def compilations():
    """A list that grows by each variant compiled in the block."""
    variants = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **event: variants.append(event["repr"])
        yield variants


@contextmanager
def replays():
    """A list that grows by each record replayed in the block."""
    records, replay = [], Record.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Record, "replay", lambda *call: records.append(call[0]) or replay(*call))
        yield records


def same_bits(results, others):
    return all(torch.equal(result, other) for result, other in zip(results, others, strict=True))
