"""NSA selection attention against the float64 reference, over shapes, lists and scales."""

import pytest
import torch
from kernel_calls import DEVICE, ON_GPU
from launch_probes import same_bits
from nsa_calls import BLOCK_SIZE, SIZES, assert_right, label, make_selection

from kernlane import assert_matches
from kernlane_kernels import nsa_selection_forward

# Makes a long input affordable in the interpreter.
ONE_HEAD = {} if ON_GPU else {"heads": (1, 1)}


@pytest.mark.parametrize("sizes", SIZES, ids=label)
def test_sizes_and_dtypes(sizes):
    blocks = 7 if ON_GPU else 1
    assert_right(make_selection(blocks * sizes["block_size"] + 9, **sizes, **ONE_HEAD))


@pytest.mark.parametrize("heads", [(4, 4), (6, 2), (32, 2), (20, 1), (130, 1)], ids=str)
def test_any_group_size(heads):
    """Groups of 3 and 20 straddle the kernel's tiles of rows, and one of 130 is taller than any tile."""
    tokens = 300 if ON_GPU else {32: 6, 130: 4}.get(heads[0], 23)
    call = make_selection(tokens, heads=heads)
    call.block_idx[:, :, 1] = -1  # An empty row that shares its tiles with others,
    call.block_idx[:, :, 2, 0] = 0  # and beside it one that is not.
    assert_right(call)


@pytest.mark.requires(gpu=True, memory_gib=2)
@pytest.mark.parametrize("group", [2, 3, 20])
def test_any_group_size_in_a_batch_that_fills_the_card(group):
    assert_right(make_selection(301, batch=120 // group, heads=(2 * group, 2), entries=6))


@pytest.mark.parametrize("tokens", [1, 2, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1])
def test_any_length(tokens):
    assert_right(make_selection(tokens).with_lists([1, -1, 0]))


def test_each_sequence_and_key_head_has_its_own_lists():
    assert_right(make_selection(2 * BLOCK_SIZE - 3, batch=3, heads=(8, 2) if ON_GPU else (2, 2)))


@pytest.mark.parametrize("entries", [1, 16, 17, 40])
def test_every_entry_of_a_list_counts(entries):
    """Each token has one real entry, in a place of its own."""
    call = make_selection(entries=entries)
    places = torch.arange(call.q.shape[2], device=DEVICE)[:, None] % entries
    is_real = places == torch.arange(entries, device=DEVICE)
    assert_right(call.with_lists(call.block_idx.clamp(min=0).minimum(call.own_block).where(is_real, -1)))


def test_more_than_sixteen_different_blocks():
    call = make_selection(20 * BLOCK_SIZE, **ONE_HEAD)
    assert_right(call.with_lists(torch.randperm(20)))


def test_neighbours_that_share_no_block():
    call = make_selection(5 * BLOCK_SIZE, **ONE_HEAD)
    assert_right(call.with_lists(torch.arange(5 * BLOCK_SIZE)[:, None] % 5))


def test_a_token_whose_rows_straddle_two_tiles_is_listed_in_both():
    call = make_selection(5 * BLOCK_SIZE, heads=(3, 1))
    assert_right(call.with_lists(torch.arange(5 * BLOCK_SIZE)[:, None] % 5))


def test_lists_that_span_hundreds_of_blocks():
    """The kernel merges lists 128 blocks at a time: these lie on both sides of such edges, and far apart."""
    blocks = 700 if ON_GPU else 259
    call = make_selection(blocks * BLOCK_SIZE, entries=4, **ONE_HEAD)
    choices = torch.tensor([0, 1, 63, 64, 127, 128, 129, 255, 256, 257, blocks - 1], device=DEVICE)
    lists = choices[torch.randint_like(call.block_idx, len(choices))]
    assert_right(call.with_lists(lists.where(call.own_block >= blocks - 3, -1)))


def test_order_repeats_and_ignored_entries_change_no_bit():
    call = make_selection()
    lists = call.block_idx
    ignored = lists.new_tensor([-1, -7, -(2**31), 1000, 2**31 - 1]).expand(*lists.shape[:3], -1)
    cluttered = torch.cat([lists, ignored, lists], dim=3)
    shuffled = cluttered.gather(3, torch.rand(cluttered.shape, device=DEVICE).argsort())
    assert same_bits(call.but(block_idx=shuffled).run(), call.run())


def test_int64_entries_do_not_wrap_around():
    """Cut to 32 bits, or multiplied by the block size, each of these would name block 0 or 1."""
    call = make_selection()
    lists = call.block_idx.long()
    wrapping = lists.new_tensor([2**32, 2**32 + 1, -(2**32), 2**60, -(2**63)]).expand(*lists.shape[:3], -1)
    wide = call.but(block_idx=torch.cat([lists, wrapping], dim=3))
    result = wide.run()
    assert_right(wide, result)
    assert same_bits(result, call.run())


def test_a_block_that_no_query_chose_may_hold_anything():
    call = make_selection().with_lists([2, 0, -1])
    for tensor in (call.k, call.v):
        tensor[:, :, BLOCK_SIZE : 2 * BLOCK_SIZE] = torch.nan
    assert_right(call)


@pytest.mark.parametrize("scale", [0.0, 1e-3, 1, 20.0, -0.3])
def test_any_scale(scale):
    """At 20, exp overflows unless each row's own largest score is subtracted first."""
    assert_right(make_selection(), scale=scale)


def test_the_log_sum_exp_is_optional():
    call = make_selection()
    assert torch.equal(nsa_selection_forward(*call), call.run()[0])


def test_log_sum_exps_merge_two_halves_of_a_list():
    call = make_selection()
    (even, even_lse), (odd, odd_lse) = (call.with_lists(half).run() for half in ([0, 2, 4], [1, 3, 5]))
    share = (even_lse - odd_lse).sigmoid()[..., None]
    whole, _ = call.with_lists(range(6)).expected()
    assert_matches(share * even + (1 - share) * odd, whole, precision=torch.bfloat16)
