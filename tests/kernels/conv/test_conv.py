"""The causal convolution: its options against the reference, and answers that can be read off the digits."""

import pytest
import torch
from kernel_calls import DEVICE, indices, make_call, make_speculative_call
from kernel_checks import assert_right, assert_same_bits, in_both_packages
from kernel_operators import CONV, CONV_PREFILL, CONV_UPDATE, each

from kernlane import assert_matches


@each(CONV)
@pytest.mark.parametrize("width", [2, 3, 4, 5, 6, 7])
def test_every_width_on_sequences_around_it(operator, width):
    assert_right(make_call(operator, [1, width - 2, width - 1, width, 9], width=width, spare_columns=2))


@pytest.mark.parametrize("width", [2, 3, 5, 7])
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
@pytest.mark.parametrize("channels", [256, 257, 2500])
def test_channels_that_fill_blocks_exactly_or_spill_into_another(operator, channels):
    assert_right(make_call(operator, [2, 5], channels=channels))


def test_more_requests_than_a_tile_with_channels_that_fill_it():
    assert_right(make_call(CONV_UPDATE, [1] * 40, channels=256))


def test_rows_before_a_prefill_read_nothing_before_its_slot():
    call = make_call(CONV_PREFILL, [12], slots=[0]).but(boundaries=indices([9, 12]))
    assert_right(call)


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


@each(CONV)
@pytest.mark.parametrize("width", [2, 4, 7])
def test_a_state_of_the_filters_width_with_the_newest_input_last(operator, width):
    call = make_call(
        operator, [1, 0, width - 1, width, 2], slots=[1, 2, 3, 4, -1], width=width, spare_columns=1
    )
    result = call.but(newest_last=True).run()
    assert_right(call.but(newest_last=True), result)
    usual = call.but(pool=call["pool"][..., 1:]).run()
    assert_same_bits(result._replace(state=result.state[..., 1:]), usual)


@each(CONV)
def test_newest_last_needs_a_column_for_each_tap(operator):
    with pytest.raises(ValueError, match="3 columns; expected 4"):
        make_call(operator).but(newest_last=True).launch()


def test_newest_last_keeps_no_drafts():
    with pytest.raises(ValueError, match="num_accepted_tokens"):
        make_speculative_call(CONV_UPDATE, [2], [1], columns=2).but(newest_last=True).launch()


@pytest.mark.parametrize("form", ["packed", "dense", "speculative"])
def test_a_step_may_overwrite_its_input(form):
    call = make_speculative_call(CONV_UPDATE, [3] * 5, [1, 2, 3, 1, 2], columns=3, slots=[1, -1, 2, 3, 4])
    call = call if form == "speculative" else call.but(accepted=None)
    call = call.dense() if form == "dense" else call
    expected, x = call.run(), call.arguments()["x"]
    result = call.launch(x=x, out=x)
    assert_same_bits(result, expected)
    assert torch.equal(call["x"], expected.output)


def test_an_output_buffer_must_have_the_shape_of_x():
    call = make_call(CONV_UPDATE)
    with pytest.raises(ValueError, match="out has shape"):
        call.launch(out=call["x"][1:])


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


@in_both_packages
@pytest.mark.parametrize(
    ("operator", "resume", "output", "state"),
    [
        (CONV_UPDATE, True, 5432, [2, 3, 4, 5]),
        (CONV_PREFILL, True, 5432, [2, 3, 4, 5]),
        (CONV_PREFILL, False, 5000, [0, 0, 0, 5]),
    ],
    ids=str,
)
def test_the_digits_of_a_state_with_the_newest_input_last(package, operator, resume, output, state):
    call = spell_out(operator, [1, 2, 3, 4], [5]).but(has_initial_state=indices([resume], torch.bool))
    result = call.but(newest_last=True).run(package)
    assert result.output.item() == output
    assert result.state.flatten().tolist() == state


@in_both_packages
def test_the_digits_of_a_tree(package):
    """4 has the children 5 and 6, and 5 has the child 7."""
    windows, parents = values(*[0] * 12).view(1, 4, 1, 3), indices([[9] * 4])
    tree = {"draft_children": indices([[1, 3, -1, -1]]), "draft_siblings": indices([[-1, 2, -1, -1]])}
    call = spell_out(CONV_UPDATE, [1, 2, 3], [4, 5, 6, 7])
    result = call.but(**tree, draft_parents=parents, draft_windows=windows).run(package)
    assert result.output.flatten().tolist() == [4321, 5432, 6432, 7543]
    assert windows.view(4, 3).tolist() == [[2, 3, 4], [3, 4, 5], [3, 4, 6], [4, 5, 7]]
    assert parents.tolist() == [[0, 0, 0, 1]]
    assert result.state.flatten().tolist() == [5, 6, 7]


def test_a_bf16_output_is_rounded_to_the_nearest_and_a_tie_to_even():
    step = 2**-7  # between neighbours just above 1
    call = make_call(CONV_UPDATE, [1], channels=4).but(activation=None)
    call = call.but(weight=call["weight"] * 0, bias=1 + step * values(0.5, 0.5 + 2**-16, 1.5 - 2**-16, 1.5))
    assert call.run().output.flatten().tolist() == [1, 1 + step, 1 + step, 1 + 2 * step]


@each(CONV)
def test_fp32_inputs_keep_their_low_bits(operator):
    fine = 1 + 2**-12
    output, _ = spell_out(operator, [fine] * 3, [fine] * 2).but(weight=values([fine] * 4)).run()
    assert_matches(output, torch.full((2, 1), 4 * fine**2, dtype=torch.float64))
