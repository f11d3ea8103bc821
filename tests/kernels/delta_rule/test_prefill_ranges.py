"""Prefill at the edges of its numbers: writes that overshoot, and states beyond fp16."""

import pytest
import torch
from kernel_calls import FEW_HEADS, ON_GPU, activated, make_call
from kernel_checks import assert_right
from kernel_operators import CHUNKED, GDN_PREFILL, KDA_BOUNDED, each

from kernlane import assert_matches


@each(CHUNKED)
@pytest.mark.parametrize(
    ("length", "keys", "beta"),
    [
        (96, 1, 1.9),
        (96, 2, 1.9),
        (61, 1, 1.3),
        pytest.param(2048, 1, 1.9, marks=pytest.mark.requires(gpu=True)),
    ],
)
def test_beta_above_one_with_keys_that_repeat(operator, length, keys, beta):
    call = make_call(operator, [length], key_size=128, value_size=128 if ON_GPU else 64, **FEW_HEADS)
    repeated = call["k"][torch.arange(length) % keys]
    call = activated(call, g=0, beta=beta).but(q=repeated.clone(), k=repeated, pool=call["pool"] * 0)
    result, expected = call.but(validate_data=True).run(), call.expected()
    assert_matches(result.output, expected.output, norm=4e-2, atol=torch.inf)
    assert_matches(result.state, expected.state, norm=4e-2, atol=torch.inf)


@each([KDA_BOUNDED, GDN_PREFILL])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_beta_up_to_two_with_any_keys_and_steep_decay(operator, dtype):
    call = make_call(operator, [40], dtype=dtype, key_size=128, **FEW_HEADS)
    g = torch.full_like(call["g"], -0.02)
    g[3:30] = -5
    assert_right(activated(call, g, beta=torch.rand(call["beta"].shape) * 2))


@each(CHUNKED)
@pytest.mark.parametrize("length", [32, 5])
def test_fp16_inputs_with_a_state_entry_beyond_fp16(operator, length):
    call = activated(make_call(operator, [length], dtype=torch.float16, **FEW_HEADS), g=-0.125, beta=0.5)
    call["pool"][1, :, 3, 5] = 65_536
    assert_right(call)


@each([KDA_BOUNDED, GDN_PREFILL])
def test_fp16_regains_its_precision_once_a_huge_state_is_forgotten(operator):
    call = activated(make_call(operator, [100], dtype=torch.float16, **FEW_HEADS), g=-1.25, beta=0.5)
    call["pool"].mul_(1e12)
    call["q"][:32] = 0  # or the first outputs would rightly overflow
    result, expected = call.run(), call.expected()
    assert_matches(result.output[64:], expected.output[64:])
    assert_matches(result.state[1], expected.state[1], precision=torch.float16)


def test_a_state_beyond_fp16_survives_the_joins_of_segments():
    call = make_call(GDN_PREFILL, [1600 if ON_GPU else 300], dtype=torch.float16, **FEW_HEADS)
    call = activated(call, g=-1e-4, beta=1e-3)
    call["pool"][1, :, 3, 5] = 100_000
    assert_right(call)


def test_beta_above_one_with_queries_beyond_fp16():
    call = activated(make_call(GDN_PREFILL, [5], **FEW_HEADS), g=-0.02, beta=1.5)
    assert_right(call.but(q=call["q"] * 1e7, k=call["k"] / 16, normalize=False))


def test_what_a_segment_leaves_of_a_state_is_not_lost_to_fp16():
    """One write takes 1000.5 from each of four keys. The other three add 750.25 of it, which fp16 lacks."""
    call = make_call(GDN_PREFILL, [1600 if ON_GPU else 300], dtype=torch.float16, **FEW_HEADS)
    call = activated(call, g=0, beta=0).but(normalize=False)
    for role in ("k", "v", "pool"):
        call[role].zero_()
    call["k"][0, :, :4], call["beta"][0] = 0.5, 1
    call["pool"][..., :4] = call["pool"].new_tensor([1001, 1000, 1000, 1001])
    assert_matches(call.run().state[1], call.expected().state[1], precision=torch.float16)
