"""Ways to watch a function of tensors run. A probe that may be blind proves that it is not."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import triton

from kernlane_kernels._common.runtime import replay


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

    def replay_graph():
        graph.replay()
        return result

    return replay_graph


@contextmanager
def syncs_forbidden():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch.ones(1, device="cuda").item()
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def variants_launched():
    """The set of compiled variants that the block launches, whichever test compiled them first."""
    variants, run = set(), triton.JITFunction.run

    def run_and_note(*args, **kwargs):
        compiled = run(*args, **kwargs)
        variants.add((compiled.name, compiled.hash))
        return compiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", run_and_note)
        patch.setattr(replay, "ENABLED", False)  # A replay goes round Triton's choice of variant.
        yield variants
    assert variants, "the probe saw no launch at all"


@contextmanager
def replays():
    """A list that grows by each record replayed in the block."""
    records, repeat = [], replay.Record.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay.Record, "replay", lambda *call: records.append(call[0]) or repeat(*call))
        yield records


def same_bits(results, others):
    return all(torch.equal(result, other) for result, other in zip(results, others, strict=True))
