"""NSA for decoding, where the queries are a sequence's last positions, and for packed sequences."""

import math

import pytest
import torch
from kernel_calls import ON_GPU
from kernel_checks import in_both_packages
from launch_probes import same_bits
from nsa_calls import (
    BLOCK_SIZE,
    SIZES,
    TOKENS,
    assert_right,
    label,
    make_decode,
    make_packed,
    make_selection,
    offsets_tensor,
)
from odd_tensors import scattered

from kernlane import assert_matches
from kernlane_kernels import nsa_selection_forward

PREFILLS = [(n, n) for n in (BLOCK_SIZE + 3, 0, 1, 2 * BLOCK_SIZE, 5)]
DECODES = [(1, TOKENS), (0, 7), (3, 2 * BLOCK_SIZE + 1), (1, 1)]
MIXED = [*DECODES, (BLOCK_SIZE + 5, TOKENS), (0, 0)]


@in_both_packages
@pytest.mark.parametrize("queries", [1, 2, BLOCK_SIZE + 3])
def test_decoding_gives_the_last_rows_of_the_whole_sequence(package, queries):
    whole = make_selection(batch=2)
    whole.block_idx[..., 0] = whole.own_block[:, 0]
    step = whole.but(q=whole.q[:, :, -queries:], block_idx=whole.block_idx[:, :, -queries:])
    for result, exact in zip(step.run(package), whole.expected(), strict=True):
        assert_matches(result, exact[:, :, -queries:])


@in_both_packages
def test_each_sequence_counts_blocks_and_positions_from_its_own_first_key(package):
    """With q = 0 and v[t] = t, a row's output is the mean place of its keys in the packed tensor."""
    call, offsets = make_packed([(1, 21), (2, 35)], heads=(1, 1), size=16, block_size=16, dtype=torch.float32)
    call.q.zero_()
    call.v.copy_(torch.arange(56)[:, None])
    o, lse = call.with_lists([[1], [0], [2]]).run(package, **offsets)
    assert o[0, 0, :, 0].tolist() == pytest.approx([18, 28.5, 54], rel=1e-6)
    assert lse[0, 0].tolist() == pytest.approx([math.log(keys) for keys in (5, 16, 3)], rel=1e-6)


@pytest.mark.parametrize("sizes", SIZES, ids=label)
def test_decoding_with_any_sizes_and_dtypes(sizes):
    assert_right(make_decode(2, 3 * sizes["block_size"] + 1, **sizes).with_lists([[3, 0], [2, 3]]))


@pytest.mark.parametrize("entries", [1, 5, 20])
def test_a_split_list_loses_no_block(entries):
    """One query has its list shared among up to 16 programs, some of which get no block or several."""
    call = make_decode(1, 19 * BLOCK_SIZE + 2, batch=2).with_lists(19 - torch.arange(entries))
    call.block_idx[1, :, :, 2:] = -1
    assert_right(call, scale=3.0)


def test_a_split_list_with_no_block():
    call = make_decode(2, TOKENS).with_lists([[-1, -1, -1], [0, -1, 1]])
    assert_right(call)
    assert torch.equal(nsa_selection_forward(*call), call.run()[0])


@pytest.mark.parametrize("lengths", [PREFILLS, DECODES, MIXED], ids=["prefills", "decodes", "mixed"])
@pytest.mark.parametrize("heads", [(4, 1), (6, 2), (70, 1) if ON_GPU else (1, 1)], ids=str)
def test_packed_sequences(lengths, heads):
    call, offsets = make_packed(lengths, heads=heads, entries=2)
    assert_right(call, **offsets)


def test_one_tensor_of_offsets_serves_queries_and_keys():
    call, offsets = make_packed(PREFILLS)
    assert same_bits(call.run(cu_seqlens=offsets["cu_seqlens"]), call.run(**offsets))


def test_offsets_of_any_stride_and_width():
    call, offsets = make_packed(DECODES, entries=1)
    odd = {"cu_seqlens": offsets["cu_seqlens"].long(), "cu_seqlens_k": scattered(offsets["cu_seqlens_k"], 3)}
    assert same_bits(call.run(**odd), call.run(**offsets))


def test_nan_stays_in_its_own_sequence():
    """The first sequence ends within a block, whose remaining places hold the keys of the second."""
    call, offsets = make_packed([(5, 5), (4, 4), (3, 3)])
    call = call.with_lists([0])
    clean, _ = call.run(**offsets)
    for tensor in call[:3]:
        tensor[:, :, 5:9] = torch.nan
    o, _ = call.run(**offsets)
    assert same_bits([o[:, :, :5], o[:, :, 9:]], [clean[:, :, :5], clean[:, :, 9:]])


@pytest.mark.parametrize("offsets", [[0, 9], [19, 21, 30]], ids=str)
def test_rows_outside_all_sequences_have_no_key(offsets):
    call = make_selection().with_lists([0, 1])
    for tensor in call[:3]:
        tensor[:, :, : offsets[0]] = tensor[:, :, offsets[-1] :] = torch.nan
    assert_right(call, cu_seqlens=offsets_tensor(offsets))


def test_rows_before_a_sequence_see_none_of_its_earlier_keys():
    call = make_decode(9, TOKENS).with_lists([0])
    call.q[:, :, :5] = torch.nan
    assert_right(call, cu_seqlens=offsets_tensor([5, 9]), cu_seqlens_k=offsets_tensor([0, TOKENS]))


def test_a_tile_that_ends_with_a_token_lists_no_block_of_the_next():
    """Every token has a block of its own, so a tile's list has no room to spare."""
    call = make_decode(130, 140 * BLOCK_SIZE, heads=(3, 1))
    assert_right(call.with_lists(torch.arange(130)[:, None]))


@in_both_packages
@pytest.mark.parametrize("offsets", [[0, 0, 0], [0]], ids=str)
def test_a_batch_of_only_padding(package, offsets):
    o, lse = make_selection().with_lists([0]).run(package, cu_seqlens=offsets_tensor(offsets))
    assert not o.any()
    assert lse.isneginf().all()


def test_queries_before_the_first_key_have_none():
    call = make_selection(9).with_lists([0])
    assert_right(call, cu_seqlens=offsets_tensor([0, 7, 9]), cu_seqlens_k=offsets_tensor([0, 3, 3]))


def test_offsets_past_the_tensors_are_clamped():
    call = make_selection()
    beyond, inside = offsets_tensor([-5, 9, 2**31 - 1]), offsets_tensor([0, 9, TOKENS])
    assert same_bits(call.run(cu_seqlens=beyond), call.run(cu_seqlens=inside))


@pytest.mark.requires(gpu=True, memory_gib=2)
@pytest.mark.parametrize("heads", [(16, 4), (64, 4), (6, 2)], ids=str)
@pytest.mark.parametrize(
    "lengths",
    [[(n, n) for n in (1300, 547, 2048, 0, 963, 271, 3063)], [(1 + n % 2, 2 + 7 * n) for n in range(150)]],
    ids=["prefills", "decodes"],
)
def test_a_packed_batch_that_fills_the_card(lengths, heads):
    call, offsets = make_packed(lengths, heads=heads, entries=16)
    first = call.run(**offsets)
    assert_right(call, first, **offsets)
    assert all(same_bits(call.run(**offsets), first) for _ in range(20))
