"""The operators that keep a state, on a GPU: graphs with new lengths, allocations and repeatability."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_calls import make_call, make_speculative_call
from kernel_checks import assert_repeatable, assert_right, assert_same_bits, needs_gpu
from kernel_operators import CHUNKED, CONV, DECODERS, KERNELS, OPERATORS, each

pytestmark = needs_gpu
needs_caching_allocator = pytest.mark.requires(caching_allocator=True)


def assert_replay_follows_new_inputs(captured, later):
    captured.run()  # Compiling is not allowed during capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = captured.launch()
    for role, value in later.inputs.items():
        if isinstance(value, torch.Tensor):
            captured[role].copy_(value)
    graph.replay()
    assert_same_bits(result, later.run())
    assert_right(later, result)


@needs_caching_allocator
@each(OPERATORS)
def test_a_graph_replays_with_new_lengths_and_slots(operator):
    later = make_call(operator, [0, 97, 7], slots=[0, 4, -1])
    assert_replay_follows_new_inputs(make_call(operator, [70, 1, 33]), later)


@needs_caching_allocator
@each(CHUNKED)
def test_a_graph_of_long_sequences_replays_with_new_lengths(operator):
    assert_replay_follows_new_inputs(make_call(operator, [1600] * 3), make_call(operator, [5, 4795, 0]))


@needs_caching_allocator
@each(DECODERS)
def test_a_graph_replays_with_new_drafts_and_acceptance(operator):
    captured = make_speculative_call(operator, [3, 1, 2], accepted=[1, 1, 1], columns=4)
    later = make_speculative_call(operator, [1, 4, 1], accepted=[4, 2, 3], columns=4)
    assert_replay_follows_new_inputs(captured, later)


@needs_caching_allocator
@each(DECODERS)
@pytest.mark.parametrize("speculative", [False, True], ids=["plain", "speculative"])
def test_decode_allocates_only_its_output(operator, speculative):
    if speculative:
        call = make_speculative_call(operator, [3, 1, 2], accepted=[2, 1, 4], columns=4)
    else:
        call = make_call(operator, [1, 1, 1]).dense()
    call.run()
    before = torch.cuda.memory_stats()
    output, _ = call.launch()
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] - before["allocation.all.allocated"] == 1
    assert output.untyped_storage().nbytes() == output.nbytes


def test_the_first_call_of_a_process_updates_the_state_once():
    """An autotuner would run the kernel on the live pool many times over."""
    script = (
        "import test_delta_rule_answers as t; [*map(t.test_one_token_decays_the_state_once, t.DELTA_RULE)]"
    )
    answers = Path(__file__).parents[1] / "delta_rule"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(answers), *sys.path])}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@each(DECODERS)
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_requests_bits_do_not_depend_on_its_batch(operator, pool_dtype):
    """A small batch has a launch setting of its own."""
    batch = make_call(operator, [2] * 40, pool_dtype=pool_dtype)
    slot = batch["slots"][:1]
    alone, together = batch.on_tokens([0, 1], [2]).but(slots=slot).run(), batch.run()
    assert_right(batch, together)
    assert torch.equal(alone.output, together.output[:2])
    assert torch.equal(alone.state[slot], together.state[slot])


@each(CONV)
@pytest.mark.parametrize("length", [1, 2])
def test_a_conv_state_is_not_overwritten_while_it_is_read(operator, length):
    assert_repeatable(make_call(operator, [length] * 64, channels=4096), runs=200)


@pytest.mark.requires(gpu=True, memory_gib=3)
@each(KERNELS)
@pytest.mark.parametrize(
    ("requests", "head_size", "dtype"),
    [
        *[(requests, 128, torch.bfloat16) for requests in (1, 8, 64, 256)],
        (8, 64, torch.float16),
        (8, 256, torch.bfloat16),
        (8, 128, torch.float32),
    ],
    ids=str,
)
def test_every_launch_setting_repeats_its_bits(operator, requests, head_size, dtype):
    sizes = {"heads": 16, "value_heads": 16, "key_size": head_size, "value_size": head_size}
    call = make_call(operator, [4096 // requests] * requests, dtype=dtype, channels=16 * head_size, **sizes)
    assert_repeatable(call, runs=50)
