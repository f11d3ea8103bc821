"""Padded requests, empty sequences and rows that belong to nobody.

The plugin fills fresh buffers with NaN, so a row that is zero here was written.
"""

import pytest
import torch
from kernel_calls import FEW_HEADS, ON_GPU, indices, make_call, normal
from kernel_checks import (
    assert_output_matches,
    assert_right,
    assert_same_bits,
    assert_state_matches,
    in_both_packages,
)
from kernel_operators import (
    CONV_PREFILL,
    DECODERS,
    KDA_BOUNDED,
    KDA_EXTEND,
    KDA_GENERAL,
    KERNELS,
    OPERATORS,
    POOLED,
    each,
)
from odd_tensors import never_written

RESTARTABLE = [CONV_PREFILL, KDA_BOUNDED, KDA_GENERAL]


@each(POOLED)
@in_both_packages
@pytest.mark.parametrize(
    ("padding", "null_block_id"),
    [([-1, -1], None), ([4, -3], None), ([0, 0], 0), ([3, 5], 3)],
    ids=["minus one", "outside the pool", "null block 0", "null block 3"],
)
def test_padding_is_never_used_as_an_address(operator, package, padding, null_block_id):
    call = make_call(operator, [2, 1, 2], slots=[2, *padding], pool_size=12, **FEW_HEADS)
    call = call.but(null_block_id=null_block_id)
    guarded, before = call["pool"], call["pool"].clone()
    output, _ = call.but(pool=guarded[4:8]).launch(package)
    assert (guarded != before).flatten(1).any(1).nonzero().tolist() == [[4 + 2]]
    assert output[:2].isfinite().all()
    assert output[:2].any()
    assert not output[2:].any()


@each(POOLED)
def test_a_64_bit_index_is_not_narrowed_into_the_pool(operator):
    assert_right(make_call(operator, slots=[2**32 + 1, 2, 3 - 2**32], index_dtype=torch.int64))


@each(POOLED)
def test_the_first_and_last_slots_are_usable(operator):
    assert_right(make_call(operator, [2, 1], slots=[0, 3], pool_size=4))


@each([operator for operator in POOLED if operator is not KDA_EXTEND])
def test_without_indices_request_n_has_row_n_and_no_null_block(operator):
    assert_right(make_call(operator, [2, 1], pool_size=2).but(slots=None, null_block_id=0))


@each(POOLED)
def test_more_rows_than_slots(operator):
    assert_right(make_call(operator, [1] * 8, slots=[-1, 1, -1, -1, -1, -1, 0, -1], pool_size=2, **FEW_HEADS))


@each(DECODERS)
def test_padded_rows_of_a_dense_batch_are_zero(operator):
    call = make_call(operator, [2, 2, 2], slots=[-1, 1, 9]).dense()
    assert_right(call)


@each(OPERATORS)
@pytest.mark.parametrize("used", [70, 0])
def test_rows_past_the_last_sequence_are_zero(operator, used):
    call = make_call(operator, [128], **FEW_HEADS).but(boundaries=indices([0, used]))
    for tensor in call.per_token().values():
        tensor[used:] = torch.nan
    result = call.run()
    assert len(result.output) == 128
    assert not result.output[used:].any()
    if used:
        assert_right(call, result)


@each(KERNELS)
def test_rows_before_the_first_sequence_are_zero(operator):
    call = make_call(operator, [70, 3], **FEW_HEADS).but(boundaries=indices([68, 70, 73]))
    assert_right(call)


@each(KERNELS)
@pytest.mark.parametrize(("bad", "clamped"), [([-3, 2, 99], [0, 2, 5]), ([0, 5, 2], [0, 5, 5])], ids=str)
def test_offsets_that_fall_or_leave_the_tokens_are_clamped(operator, bad, clamped):
    call = make_call(operator, [2, 3], **FEW_HEADS)
    assert_same_bits(call.but(boundaries=indices(bad)).run(), call.but(boundaries=indices(clamped)).run())


@each(KERNELS)
def test_a_sequence_beyond_all_tokens_changes_no_state(operator):
    call = make_call(operator, [70], **FEW_HEADS).but(boundaries=indices([999, 1020]))
    assert torch.equal(call.run().state, call["pool"])


if not ON_GPU:

    @each(KERNELS)
    def test_an_empty_sequence_does_not_store_to_a_slot_that_may_be_anothers(operator):
        call = make_call(operator, [0, 1], slots=[1, -1], **FEW_HEADS)
        with never_written(call["pool"].shape) as pool:
            assert not call.but(pool=pool).launch().output.any()


@each(OPERATORS)
@pytest.mark.parametrize("lengths", [(64, 0, 64), (0, 5), (5, 0)], ids=str)
def test_an_empty_sequence_keeps_its_state_and_disturbs_no_other(operator, lengths):
    call = make_call(operator, lengths, **FEW_HEADS)
    output, state = call.run()
    for n, length in enumerate(lengths):
        slot = n if call["slots"] is None else call["slots"][n].item()
        rows = slice(sum(lengths[:n]), sum(lengths[: n + 1]))
        if length == 0:
            assert torch.equal(state[slot], call["pool"][slot])
            continue
        solo = call.on_tokens(rows, [length]).but(pool=call["pool"][slot, None], slots=indices([0]))
        if operator.family == "conv":
            solo = solo.but(has_initial_state=call["has_initial_state"][:1])
        expected = solo.expected()
        assert_output_matches(call, output[rows], expected.output)
        assert_state_matches(call, state[slot], expected.state[0])


@each(KERNELS)
def test_a_sequence_of_nan_spoils_no_other(operator):
    call = make_call(operator, [3, 2, 1], slots=[1, 0, 2], **FEW_HEADS)
    clean = call.run()
    for tensor in call.per_token().values():
        tensor[3:5] = torch.nan
    output, state = call.run()
    assert output[3:5].isnan().all()
    assert torch.equal(output[[0, 1, 2, 5]], clean.output[[0, 1, 2, 5]])
    assert torch.equal(state[1:], clean.state[1:])


@each(OPERATORS)
@in_both_packages
@pytest.mark.parametrize("lengths", [(0, 0), ()], ids=["empty sequences", "no sequences"])
def test_a_batch_without_tokens_changes_nothing(operator, package, lengths):
    call = make_call(operator, lengths)
    output, state = call.run(package)
    assert len(output) == 0
    assert torch.equal(state, call["pool"])


@each(DECODERS)
@in_both_packages
def test_a_dense_batch_may_be_empty(operator, package):
    call = make_call(operator, ()).dense()
    output, state = call.run(package)
    assert len(output) == 0
    assert torch.equal(state, call["pool"])


@each(RESTARTABLE)
@in_both_packages
@pytest.mark.parametrize("lengths", [(0, 1, 2), (0, 0, 0)], ids=str)
def test_a_stale_slot_is_ignored_without_an_initial_state(operator, package, lengths):
    call = make_call(operator, lengths, slots=[0, 1, 2], pool_size=3)
    call = call.but(has_initial_state=indices([False, False, True], torch.bool))
    call["pool"][:2] = torch.nan
    result = call.run(package)
    assert not result.state[0].any()
    assert result.state.isfinite().all()
    if any(lengths):
        call["pool"][:2] = normal(*call["pool"][:2].shape)
        assert_right(call, result)
