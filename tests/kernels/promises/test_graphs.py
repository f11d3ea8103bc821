"""As an engine does: capture a step once, then replay it on live pools while all its inputs change.

With no GPU, calling the step again stands in for the replay. That checks the tests, and no graph.
"""

import pytest
import torch
from conv_kda_calls import POOLS, assert_as_two_calls, make_step
from kernel_calls import FEW_HEADS, ON_GPU, indices, make_call, make_speculative_call
from kernel_checks import assert_right
from kernel_operators import CONV_PREFILL, DECODERS, KDA_BOUNDED, each
from launch_probes import graph_of

from kernlane_kernels import fused_conv_recurrent_kda

pytestmark = pytest.mark.requires(caching_allocator=ON_GPU)


def refill(captured, later, keep):
    """Give the captured tensors new values. Returns `later`, with a copy of each pool as it now stands."""
    for name, value in later.items():
        if isinstance(value, torch.Tensor) and name not in keep:
            captured[name].copy_(value)
    return later | {name: captured[name].clone() for name in keep}


def assert_replays_are_right(captured, later_calls):
    replay = graph_of(captured.launch)
    for later in later_calls:
        later = later.but(**refill(captured.inputs, later.inputs, keep=["pool"]))
        assert_right(later, replay())


@each(DECODERS)
def test_plain_decode_as_requests_come_and_go(operator):
    captured, *later = (
        make_call(operator, [1, 1], slots=slots, **FEW_HEADS).dense() for slots in ([-1, -1], [3, -1], [0, 3])
    )
    assert_replays_are_right(captured, later)


@each(DECODERS)
def test_speculative_decode_with_new_slots_counts_and_unused_rows(operator):
    def step(offsets, accepted, table):
        call = make_speculative_call(operator, [2, 1], accepted, columns=2, **FEW_HEADS)
        slots = indices(table) if call["slots"].ndim == 2 else indices(table)[:, 0].clone()
        return call.but(boundaries=indices(offsets), slots=slots)

    captured = step([0, 0, 0], [1, 1], [[-1, -1], [-1, -1]])
    later = [step([0, 2, 3], [1, 1], [[1, 4], [3, 2]]), step([0, 1, 2], [1, 2], [[-1, -1], [1, 4]])]
    assert_replays_are_right(captured, later)


@each([CONV_PREFILL, KDA_BOUNDED])
def test_prefill_that_starts_and_then_resumes_with_unused_rows(operator):
    def step(offsets, slot, resumes):
        call = make_call(operator, [5], slots=[slot], **FEW_HEADS)
        return call.but(boundaries=indices(offsets), has_initial_state=indices([resumes], torch.bool))

    assert_replays_are_right(step([0, 0], -1, True), [step([0, 5], 2, False), step([0, 2], 2, True)])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_one_launch_step(compiled):
    function = fused_conv_recurrent_kda
    if compiled:
        function = torch.compile(function, backend="inductor" if ON_GPU else "aot_eager", fullgraph=True)
    captured = make_step([2, 1], [1, 1]) | {"cu_seqlens": indices([0, 0, 0])}
    replay = graph_of(lambda: function(**captured))
    padded = {"ssm_state_indices": indices([[-1, -1, -1], [6, 2, 5]]), "cu_seqlens": indices([0, 1, 2])}
    for later in (make_step([1, 2], [3, 2]), make_step([2, 1], [1, 2]) | padded):
        later = refill(captured, later, keep=POOLS)
        assert_as_two_calls(later, (replay(), *(captured[name] for name in POOLS)))
