"""Speculative decoding: drafts are computed, some are accepted, and the rest must leave no trace."""

import random

import pytest
import torch
from kernel_calls import DEVICE, FEW_HEADS, indices, make_call, make_speculative_call
from kernel_checks import assert_right, assert_same_bits, in_both_packages
from kernel_operators import DECODERS, GDN_DECODE, KDA_DECODE, each

WITH_TABLES = [KDA_DECODE, GDN_DECODE]


def decode_one_token_at_a_time(call, requests, steps):
    """Outputs [requests,steps,...], where request n's true tokens are the call's from row n · steps."""
    slots = call["slots"] if call["slots"].ndim == 1 else call["slots"][:, 0]
    call = call.but(pool=call["pool"].clone(), slots=slots, accepted=None)
    rows = torch.arange(requests * steps, device=DEVICE).view(requests, steps)
    return torch.stack(
        [call.on_tokens(step, [1] * requests).dense().launch().output for step in rows.T], dim=1
    )


def assert_speculation_changes_nothing(operator, schedule, columns, **dtypes):
    """Each step of `schedule` gives every request's (tokens computed, tokens then accepted)."""
    requests = len(schedule[0])
    steps = max(sum(kept for _, kept in history) for history in zip(*schedule, strict=True))
    call = make_speculative_call(
        operator, [steps + 1] * requests, [1] * requests, columns, **dtypes, **FEW_HEADS
    )
    expected = decode_one_token_at_a_time(call, requests, steps)
    garbage_row = requests * steps
    for tensor in call.per_token().values():
        tensor[garbage_row] = torch.nan

    done = [0] * requests
    for step in schedule:
        rows = [
            n * steps + done[n] + t if t < kept else garbage_row
            for n, (length, kept) in enumerate(step)
            for t in range(length)
        ]
        lengths, accepted = zip(*step, strict=True)
        outputs = call.on_tokens(rows, lengths).launch().output.split(lengths)
        for n, kept in enumerate(accepted):
            assert torch.equal(outputs[n][:kept], expected[n, done[n] : done[n] + kept]), (
                f"request {n} of {step}"
            )
            done[n] += kept
        call = call.but(accepted=indices(accepted))
    assert expected.flatten(2).any(2).all(), "zeros would equal each other too"


@each(DECODERS)
@pytest.mark.parametrize(
    ("seed", "dtype", "pool_dtype"),
    [
        (0, torch.bfloat16, torch.float32),
        (1, torch.bfloat16, torch.float32),
        (2, torch.bfloat16, torch.bfloat16),
        (3, torch.float32, torch.float32),
        (4, torch.float16, torch.float16),
    ],
    ids=str,
)
def test_any_drafts_and_acceptance_give_the_bits_of_one_token_decoding(operator, seed, dtype, pool_dtype):
    choose = random.Random(seed).randint
    columns = 8 if seed % 2 else 4
    schedule = [[(length := choose(1, columns), choose(1, length)) for _ in range(2)] for _ in range(4)]
    assert_speculation_changes_nothing(operator, schedule, columns, dtype=dtype, pool_dtype=pool_dtype)


@each(DECODERS)
def test_ragged_drafts_where_more_were_accepted_than_follow(operator):
    schedule = [[(1, 1), (4, 4), (2, 2)], [(3, 2), (1, 1), (1, 1)], [(1, 1)] * 3]
    assert_speculation_changes_nothing(operator, schedule, columns=4)


@each(DECODERS)
def test_ragged_packing_without_speculation_gives_the_bits_of_one_token_decoding(operator):
    call = make_call(operator, [4] * 3)
    rows = [0, 4, 5, 6, 7, 8, 9]
    expected = decode_one_token_at_a_time(call, requests=3, steps=4).flatten(0, 1)[rows]
    packed = call.on_tokens(rows, [1, 4, 2])
    result = packed.run()
    assert torch.equal(result.output, expected)
    assert_right(packed, result)


@each(DECODERS)
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_packed_step_matches(operator, pool_dtype):
    assert_right(
        make_speculative_call(operator, [4, 1, 0, 2], [2, 4, 3, 1], columns=4, pool_dtype=pool_dtype)
    )


@each(DECODERS)
def test_a_dense_step_matches(operator):
    assert_right(make_speculative_call(operator, [3, 3], [4, 2], columns=4, index_dtype=torch.int64).dense())


@each(DECODERS)
@in_both_packages
@pytest.mark.parametrize(
    ("stale", "clamped"), [([1, 0], [1, 1]), ([4, 1], [3, 1]), ([-7, 2**31 - 1], [1, 3])], ids=str
)
def test_a_stale_accepted_count_is_clamped(operator, package, stale, clamped):
    call = make_speculative_call(operator, [2, 2], stale, columns=3)
    if operator in WITH_TABLES:
        call = call.but(slots=indices([[1, 2, 3], [4, 5, 6]]))
    result = call.run(package)
    call = call.but(accepted=indices(clamped))
    assert_same_bits(result, call.run(package))
    assert_right(call, result)


@each(WITH_TABLES)
def test_a_table_without_counts_starts_from_its_first_column(operator):
    assert_right(make_speculative_call(operator, [2, 3], [1, 1], columns=3).but(accepted=None))


@each(WITH_TABLES)
def test_a_slot_list_has_only_one_column_to_accept(operator):
    assert_right(make_call(operator).but(accepted=indices([2, 1, 3])))


@each(WITH_TABLES)
def test_a_padded_start_slot_pads_the_request_and_a_later_one_skips_its_store(operator):
    table = [[1, -1, 2], [3, 0, 4], [-1, 5, 9], [0, 6, 7]]
    call = make_call(operator, [3] * 4, slots=table, pool_size=9)
    assert_right(call.but(accepted=indices([2, 1, 2, 1]), null_block_id=0))


@each(DECODERS)
def test_a_packed_request_longer_than_its_room_is_computed_but_never_stored_past_it(operator):
    assert_right(make_speculative_call(operator, [5, 1], [2, 1], columns=3))
