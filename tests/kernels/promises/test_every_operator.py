"""What each operator promises about replay, graphs, syncs, compilations and devices."""

import pytest
import torch
from kernel_checks import needs_gpu
from launch_probes import replays, syncs_forbidden, variants_launched
from operator_table import NOT_OPERATORS, TABLE, assert_same_outcome, copied, every_operator, tensors_in

import kernlane_kernels
from kernlane_kernels._common.runtime import replay


@pytest.fixture(autouse=True)
def _nothing_recorded_yet():
    """So a test's first call is recorded and its second is replayed, which are two paths to a launch."""
    replay.RECORDS.clear()


def test_the_table_has_every_operator():
    listed = {row.name for row in TABLE} | NOT_OPERATORS
    assert listed == set(kernlane_kernels.__all__), "each needs a row in support/operator_table.py"


@every_operator
def test_a_repeat_is_replayed_on_its_own_tensors(row):
    first, second = row.draw(1), row.draw(1)
    expected = row.plain_outcome(second)
    with replays() as replayed:
        row.outcome(first)
        assert_same_outcome(row.outcome(second), expected)
    assert len(replayed) == 1, "the operator works on tensor data outside `allocate` and `launch`"


@pytest.mark.requires(gpu=True, caching_allocator=True)
@every_operator
@pytest.mark.parametrize("recorded", [False, True], ids=["recording", "replaying"])
def test_a_graph_follows_new_inputs(row, recorded):
    captured, later = row.draw(35), row.draw(35)
    expected = row.plain_outcome(later)
    row.outcome(captured)  # Compiling is not allowed during capture.
    if not recorded:
        replay.RECORDS.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outcome = row.outcome(captured)
    for name, tensor in tensors_in(later).items():
        tensors_in(captured)[name].copy_(tensor)
    graph.replay()
    assert_same_outcome(outcome, expected)


@needs_gpu
@every_operator
def test_the_host_never_waits(row):
    arguments = row.draw(35)
    with syncs_forbidden():
        outcomes = [row.outcome(copied(arguments)) for _ in range(2)]
    assert_same_outcome(outcomes, [row.plain_outcome(arguments)] * 2)


@needs_gpu
@every_operator
def test_new_lengths_compile_nothing(row):
    with variants_launched() as warm:
        for length in (1, 17):
            row.outcome(row.draw(length))
    with variants_launched() as later:
        for length in range(2, 50):
            row.outcome(row.draw(length))
    assert later <= warm


@pytest.mark.requires(gpu=True, gpus=2)
@every_operator
def test_launches_go_to_the_tensors_device(row):
    with torch.cuda.device(1):
        arguments = row.draw(35)
        expected = row.plain_outcome(arguments)
    with torch.cuda.device(0):
        outcomes = [row.outcome(copied(arguments)) for _ in range(2)]
        assert torch.cuda.current_device() == 0
    assert_same_outcome(outcomes, [expected] * 2)  # which compares devices too
