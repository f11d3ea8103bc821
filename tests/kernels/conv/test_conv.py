"""The causal convolution: its options against the reference, and answers that can be read off the digits."""

import pytest
import torch
from kernel_calls import DEVICE, indices, make_call, make_speculative_call
from kernel_checks import assert_right, assert_same_bits, in_both_packages
from kernel_operators import CONV, CONV_PREFILL, CONV_UPDATE, each

from kernlane import assert_matches


@each(CONV)
@pytest.mark.parametrize("width", [2, 3, 4, 5, 6])
def test_every_width_on_sequences_around_it(operator, width):
    assert_right(make_call(operator, [1, width - 2, width - 1, width, 9], width=width, spare_columns=2))


@pytest.mark.parametrize("width", [2, 3, 5, 6])
def test_every_width_when_speculating(width):
    assert_right(make_speculative_call(CONV_UPDATE, [4, 1, 2], [3, 4, 1], columns=4, width=width))


@each(CONV)
@pytest.mark.parametrize(
    ("dtype", "pool_dtype", "weight_dtype"),
    [
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16, torch.float16),
        (torch.float32, torch.float32, torch.float32),
    ],
    ids=str,
)
def test_mixed_dtypes(operator, dtype, pool_dtype, weight_dtype):
    call = make_call(operator, [5, 2], dtype=dtype, pool_dtype=pool_dtype)
    layer = {role: call[role].to(weight_dtype) for role in ("weight", "bias")}
    assert_right(call.but(**layer, has_initial_state=indices([True, False], torch.bool)))


@each(CONV)
def test_no_bias_and_no_activation(operator):
    assert_right(make_call(operator).but(bias=None, activation=None))


@each(CONV)
@pytest.mark.parametrize(("spelling", "meaning"), [("swish", "silu"), (True, "silu"), (False, None)])
def test_spellings_of_the_activation(operator, spelling, meaning):
    call = make_call(operator, [2])
    assert_same_bits(call.but(activation=spelling).run(), call.but(activation=meaning).run())


@each(CONV)
def test_silu_survives_huge_inputs(operator):
    call = make_call(operator, [5])
    assert_right(call.but(x=call["x"] * 1000))


@each(CONV)
def test_channels_outermost_in_the_pool_and_in_x(operator):
    call = make_call(operator)
    assert_right(call.but(pool=call["pool"].contiguous(), x=call["x"].T.contiguous().T))


@each(CONV)
def test_channels_that_fill_several_blocks_and_part_of_another(operator):
    assert_right(make_call(operator, [2, 5], channels=2500))


def test_prefill_across_many_blocks_of_tokens():
    call = make_call(CONV_PREFILL, [257, 2, 128, 0, 31, 600])
    assert_right(call.but(has_initial_state=indices([1, 0, 0, 1, 1, 0], torch.bool)))


def test_prefill_starts_from_nothing_unless_told_otherwise():
    assert_right(make_call(CONV_PREFILL).but(has_initial_state=None))


@pytest.mark.parametrize("length", [1, 2, 7])
def test_dense_updates(length):
    assert_right(make_call(CONV_UPDATE, [length] * 3).dense())


@pytest.mark.parametrize("max_query_len", [1, 9, 16])
def test_max_query_len_is_only_a_hint(max_query_len):
    assert_right(make_call(CONV_UPDATE, [9, 1]).but(max_query_len=max_query_len))


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float32, device=DEVICE)


def spell_out(operator, history, tokens):
    """One channel whose output's digits are its inputs, newest first."""
    call = make_call(operator, [len(tokens)], slots=[0], channels=1)
    layer = {"weight": values([1, 10, 100, 1000]), "bias": None, "activation": None}
    return call.but(x=values(*tokens)[:, None], pool=values([history]), **layer)


@in_both_packages
@pytest.mark.parametrize(
    ("accepted", "output", "state"), [(1, 7432, [3, 4, 7]), (2, 7543, [4, 5, 7]), (3, 7654, [5, 6, 7])]
)
def test_speculative_rollback(package, accepted, output, state):
    drafted = spell_out(CONV_UPDATE, [1, 2, 3, 0, 0], [4, 5, 6]).but(accepted=indices([1])).run(package)
    assert drafted.output.flatten().tolist() == [4321, 5432, 6543]
    assert drafted.state.flatten().tolist() == [2, 3, 4, 5, 6]
    resumed = spell_out(CONV_UPDATE, [2, 3, 4, 5, 6], [7]).but(accepted=indices([accepted])).run(package)
    assert resumed.output.item() == output
    assert resumed.state.flatten().tolist() == [*state, 5, 6]


@in_both_packages
@pytest.mark.parametrize(
    ("operator", "resume", "output", "state"),
    [
        (CONV_UPDATE, True, 4321, [2, 3, 4]),
        (CONV_PREFILL, True, 4321, [2, 3, 4]),
        (CONV_PREFILL, False, 4000, [0, 0, 4]),
    ],
    ids=str,
)
def test_fewer_tokens_than_the_history(package, operator, resume, output, state):
    call = spell_out(operator, [1, 2, 3, 9], [4]).but(has_initial_state=indices([resume], torch.bool))
    result = call.run(package)
    assert result.output.item() == output
    assert result.state.flatten().tolist() == [*state, 9]


@each(CONV)
def test_fp32_inputs_keep_their_low_bits(operator):
    fine = 1 + 2**-12
    output, _ = spell_out(operator, [fine] * 3, [fine] * 2).but(weight=values([fine] * 4)).run()
    assert_matches(output, torch.full((2, 1), 4 * fine**2, dtype=torch.float64))
