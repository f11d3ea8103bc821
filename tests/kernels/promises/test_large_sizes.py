"""Offsets past 32 bits, and more programs than the second and third axes of a grid allow."""

import pytest
import torch
from kernel_calls import DEVICE, FEW_HEADS, boundaries_of, indices, make_call
from kernel_checks import assert_output_matches, assert_right, assert_state_matches, needs_gpu
from kernel_operators import KERNELS, each
from odd_tensors import needs_address_space, untouched

NARROW = {"key_size": 16, "value_size": 16, "channels": 64}


@needs_address_space(gib=9)
@each(KERNELS)
def test_a_slot_two_billion_elements_into_the_pool(operator):
    """The pool has the slot stride of [4097,32,128,128]."""
    call = make_call(operator, [2], slots=[2], pool_size=3)
    small, slot_stride = call["pool"], 32 * 128 * 128
    pool = untouched(4097 * slot_stride, small.dtype)
    pool = pool.as_strided((4097, *small.shape[1:]), (slot_stride, *small.stride()[1:]))
    pool[-3:] = small
    output, _ = call.but(pool=pool, slots=indices([4096])).launch()
    assert_right(call, (output, pool[-3:]))


@needs_address_space(gib=5)
@each(KERNELS)
def test_tokens_a_billion_elements_apart(operator):
    """The far token is reached once from within a sequence, and once as the start of one."""
    buffer = untouched(2**31 + 2**20, torch.bfloat16)
    for lengths in ([3], [2, 1]):
        call = make_call(operator, lengths, **FEW_HEADS)
        spread = {
            role: buffer.as_strided(tensor.shape, (2**30, *tensor.stride()[1:]), n * 2**16).copy_(tensor)
            for n, (role, tensor) in enumerate(call.per_token().items())
        }
        assert_right(call, call.but(**spread).run())


def assert_right_after_silence(call, tokens):
    """Zeros leave a zero state as it is, so a sequence of `tokens` that ends with the call's ends like it."""
    call["pool"].zero_()
    tail = call["boundaries"][-1].item()
    padded = {id(tensor): tensor for tensor in call.per_token().values()}
    for key, tensor in padded.items():
        padded[key] = tensor.new_zeros(tokens, *tensor.shape[1:])
        padded[key][-tail:] = tensor
    long = {role: padded[id(tensor)] for role, tensor in call.per_token().items()}
    output, state = call.but(**long, boundaries=indices([0, tokens])).run()
    assert_right(call, (output[-tail:], state))


@pytest.mark.requires(gpu=True, memory_gib=26)
@each(KERNELS)
def test_a_sequence_of_two_billion_elements(operator):
    call = make_call(operator, [130], heads=64, value_heads=64, channels=64 * 128)
    if operator.family != "conv":  # One tensor in several roles takes a quarter of the memory.
        call = call.but(**{role: call["q"] for role in ("k", "v", "g") if call[role].ndim == 3})
    assert_right_after_silence(call, 262_208)


@needs_gpu
@each(KERNELS)
def test_more_tokens_than_a_grid_axis(operator):
    assert_right_after_silence(make_call(operator, [130], **NARROW), 65_537)


@pytest.mark.requires(gpu=True, memory_gib=6)
@each([operator for operator in KERNELS if not operator.decodes])
def test_more_chunks_than_a_grid_axis(operator):
    call = make_call(operator, [130], **NARROW)
    assert_right_after_silence(call, 65_536 * 64 + 130)


@pytest.mark.requires(gpu=True, memory_gib=2)
@each(KERNELS)
@pytest.mark.parametrize(("requests", "value_heads"), [(1024, 64), (65_540, 4)])
def test_more_requests_and_heads_than_a_grid_axis(operator, requests, value_heads):
    """Every request is a copy of one of four, so four requests' reference checks them all."""
    call = make_call(operator, [1] * 4, slots=range(4), pool_size=4, value_heads=value_heads, **NARROW)
    copied = torch.arange(requests, device=DEVICE) % 4
    per_request = {role: call[role][copied] for role in ("pool", "has_initial_state") if role in call.inputs}
    many = call.but(**{role: tensor[copied] for role, tensor in call.per_token().items()}, **per_request)
    output, state = many.but(
        slots=indices(range(requests)), boundaries=boundaries_of([1] * requests)
    ).launch()
    expected = call.expected()
    assert_output_matches(call, output, expected.output[copied])
    assert_state_matches(call, state, expected.state[copied])
