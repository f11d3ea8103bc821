"""NSA with any strides, offsets past 32 bits, more programs than a grid axis holds, and bounded scratch."""

import pytest
import torch
from kernel_calls import ON_GPU
from kernel_checks import needs_gpu
from launch_probes import same_bits
from nsa_calls import BLOCK_SIZE, assert_right, make_selection
from odd_tensors import needs_address_space, scattered, untouched
from torch.nn.functional import pad

NARROW = {"heads": (4, 1), "size": 16, "block_size": 32, "dtype": torch.float16}
TWO_OF_EACH = {"batch": 2} if ON_GPU else {"tokens": 19, "batch": 2, "heads": (4, 2)}


def test_any_strides():
    call = make_selection(**TWO_OF_EACH)
    # The gaps differ, so that one input's strides never fit another.
    views = {name: scattered(tensor, gap) for gap, (name, tensor) in enumerate(call.tensors.items(), start=2)}
    assert_right(call, call.but(**views).run())


def test_slices_of_a_projection_give_the_bits_of_the_contiguous_call():
    call = make_selection(**TWO_OF_EACH)
    heads = torch.cat([call.q, call.k, call.v], dim=1).transpose(1, 2)
    projection = pad(heads.flatten(2), (1, 2), value=torch.nan)  # No row is aligned like the one before.
    views = projection[..., 1:-2].unflatten(2, heads.shape[2:]).transpose(1, 2)
    q, k, v = views.split([tensor.shape[1] for tensor in call[:3]], dim=1)
    lists = pad(call.block_idx, (1, 1))[..., 1:-1]
    assert same_bits(call.but(q=q, k=k, v=v, block_idx=lists).run(), call.run())


@needs_gpu
@pytest.mark.parametrize(("size", "block_size"), [(128, 128), (72, 64), (64, 16), (32, 32)])
def test_the_layout_of_the_keys_changes_no_bit(size, block_size):
    """On Hopper, keys with tokens before heads come by TMA, and misaligned ones go to the other kernel."""
    call = make_selection(batch=2, size=size, block_size=block_size)
    result = call.run()
    assert_right(call, result)
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (call.k, call.v))
    assert same_bits(call.but(k=k, v=v).run(), result)
    assert same_bits(call.but(k=pad(call.k, (1, 0))[..., 1:]).run(), result)


def test_expanded_inputs():
    call = make_selection(**TWO_OF_EACH)
    assert_right(
        call.but(**{name: x[:1, :1].expand_as(x) for name, x in call.tensors.items() if name != "q"})
    )


def test_no_input_is_written():
    call = make_selection()
    before = [tensor.clone() for tensor in call.tensors.values()]
    call.run()
    assert same_bits(call.tensors.values(), before)


@needs_address_space(gib=9)
@pytest.mark.parametrize("axis", range(3), ids=["sequences", "heads", "tokens"])
def test_entries_a_billion_elements_apart(axis):
    """All four inputs lie in one buffer, with the last of three entries past 2³¹ elements."""
    call = make_selection(3, batch=3 if axis == 0 else 1, heads=(3, 3) if axis == 1 else (2, 2))
    call.block_idx[:, :, 0], call.block_idx[:, :, 1:, 0] = -1, 0
    buffer, spread = untouched(2**31 + 2**20, torch.int32), {}
    for n, (name, tensor) in enumerate(call.tensors.items()):
        strides = [2**30 if dim == axis else stride for dim, stride in enumerate(tensor.stride())]
        spread[name] = buffer.view(tensor.dtype).as_strided(tensor.shape, strides, n * 2**16).copy_(tensor)
    assert_right(call, call.but(**spread).run())


def assert_right_at_the_end_of(call, tokens):
    """The call's tokens, as the last of a long sequence, choose the same keys and give the same results."""
    skipped = tokens - call.q.shape[2]
    q, k, v = (pad(tensor, (0, 0, skipped, 0)) for tensor in call[:3])
    shifted = torch.where(call.block_idx < 0, -1, call.block_idx + skipped // call.block_size)
    o, lse = call.but(q=q, k=k, v=v, block_idx=pad(shifted, (0, 0, skipped, 0), value=-1)).run()
    assert_right(call, (o[:, :, skipped:], lse[:, :, skipped:]))
    assert lse[:, :, :skipped].isneginf().all()


@pytest.mark.requires(gpu=True, memory_gib=10)
def test_a_sequence_of_two_billion_elements():
    assert_right_at_the_end_of(make_selection(3 * BLOCK_SIZE, heads=(64, 4)), 262_208)


@pytest.mark.requires(gpu=True, memory_gib=2)
def test_more_tiles_and_blocks_than_a_grid_axis():
    assert_right_at_the_end_of(make_selection(33, **NARROW), 65_536 * 32 + 33)


@pytest.mark.requires(gpu=True, memory_gib=2)
def test_more_sequences_than_a_grid_axis():
    assert_right(make_selection(3, batch=65_537, entries=1, **NARROW))


@pytest.mark.requires(gpu=True, memory_gib=9, caching_allocator=True)
def test_64_heads_of_32768_tokens_need_under_a_gibibyte_of_scratch():
    call = make_selection(32_768, heads=(64, 4), entries=16)
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    o, lse = call.run()
    allocated = torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before
    assert allocated - o.nbytes - lse.nbytes < 2**30
    assert_right(call, (o, lse))
