"""KDA and Gated DeltaNet against the float64 reference, option by option."""

import pytest
import torch
from kernel_calls import FEW_HEADS, activated, make_call, make_speculative_call, uniform
from kernel_checks import assert_output_matches, assert_right, assert_same_bits, assert_state_matches
from kernel_operators import DELTA_RULE, GDN, GDN_PREFILL, KDA, KDA_BOUNDED, KDA_DECODE, KDA_FUNCTIONAL, each
from torch.nn.functional import normalize

WITH_FRESH_STATES = [*GDN, KDA_FUNCTIONAL]


@each(DELTA_RULE)
@pytest.mark.parametrize(
    ("dtype", "pool_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.float32, torch.float32),
        (torch.float16, torch.float16),
    ],
    ids=str,
)
def test_dtypes(operator, dtype, pool_dtype):
    assert_right(make_call(operator, dtype=dtype, pool_dtype=pool_dtype, **FEW_HEADS))


@each(DELTA_RULE)
def test_gates_in_fp32_beside_16_bit_activations(operator):
    call = make_call(operator, operator.typical_lengths[:1])
    assert_right(call.but(g=call["g"].float() * 1.001, beta=call["beta"].float() * 0.999))


@each(DELTA_RULE)
@pytest.mark.parametrize(("key_size", "value_size"), [(16, 16), (100, 72), (17, 256), (256, 40)])
def test_head_sizes(operator, key_size, value_size):
    lengths = [2 if operator.decodes else 18]
    assert_right(make_call(operator, lengths, key_size=key_size, value_size=value_size))


@each(DELTA_RULE)
@pytest.mark.parametrize(("heads", "value_heads"), [(2, 2), (2, 6)])
def test_grouped_heads(operator, heads, value_heads):
    assert_right(make_call(operator, [2], heads=heads, value_heads=value_heads))


@each(DELTA_RULE)
def test_a_dense_batch(operator):
    assert_right(make_call(operator, [operator.typical_lengths[0]] * 2).dense())


@each(DELTA_RULE)
def test_nothing_fused_and_a_scale_of_its_own(operator):
    call = make_call(operator)
    call = activated(call, uniform(-0.2, 0, *call["g"].shape), uniform(0, 1, *call["beta"].shape))
    assert_right(call.but(k=normalize(call["k"], dim=-1) * 0.9, normalize=False, scale=0.37))


@each(DELTA_RULE)
@pytest.mark.parametrize("size", [0, 1e-4], ids=["zero", "below the epsilon"])
def test_the_norm_of_tiny_vectors(operator, size):
    call = make_call(operator, [4])
    call["q"][1] *= size
    call["k"][2] *= size
    assert_right(call)


@each(KDA)
def test_a_lower_bound_other_than_the_default(operator):
    assert_right(make_call(operator).but(lower_bound=-1.5))


@each([operator for operator in KDA if operator is not KDA_BOUNDED])
def test_the_unbounded_gate(operator):
    call = make_call(operator).but(lower_bound=None)
    call["g"][::5, :, ::3] *= 30
    assert_right(call)


@each(KDA)
def test_a_gate_without_bias(operator):
    call = make_call(operator)
    assert_right(call.but(g=call["g"] - 4, g_bias=None))


@each(KDA)
def test_gate_parameters_of_any_shape(operator):
    call = make_call(operator, [2])
    a_log, bias = call["a_log"].view(1, 1, -1, 1), call["g_bias"].view(len(call["a_log"]), -1)
    assert_same_bits(call.but(a_log=a_log, g_bias=bias).run(), call.run())


@each(WITH_FRESH_STATES)
@pytest.mark.parametrize("state_v_first", [False, True])
def test_without_indices_the_state_is_only_read(operator, state_v_first):
    call = make_call(operator, pool_size=3).but(slots=None, state_v_first=state_v_first)
    if not state_v_first:
        call = call.but(pool=call["pool"].mT.contiguous())
    before = call["pool"].clone()
    result = call.launch()
    assert torch.equal(call["pool"], before)
    assert_right(call, result)


@each(WITH_FRESH_STATES)
def test_a_fresh_state_is_fp32_and_only_made_on_request(operator):
    call = make_call(operator, [2], pool_size=1, pool_dtype=torch.bfloat16).but(slots=None)
    kept, dropped = call.run(), call.but(output_final_state=False).run()
    assert kept.state.dtype == torch.float32
    assert_right(call, kept)
    assert dropped.state is None
    assert torch.equal(dropped.output, kept.output)


@each([KDA_DECODE, *WITH_FRESH_STATES])
def test_no_initial_state_means_zero(operator):
    call = make_call(operator).but(pool=None, slots=None)
    result = call.run()
    assert result.state.dtype == torch.float32
    assert_right(call, result)


@each(GDN)
def test_a_pool_with_keys_first_is_returned_unasked(operator):
    call = make_call(operator).but(state_v_first=False, output_final_state=False)
    call = call.but(pool=call["pool"].mT.contiguous())
    pool = call["pool"].clone()
    result = call.but(pool=pool).launch()
    assert result.state is pool
    assert_right(call, result)


def test_decode_returns_the_pool_and_the_buffer_it_was_given():
    call = make_call(KDA_DECODE, slots=[1, -1, 2])
    pool = call["pool"].clone()
    buffer = torch.stack([torch.full_like(call["v"], 7)] * 2, dim=-1)
    result = call.but(pool=pool, out=buffer[None, ..., 0]).launch()
    assert result.state is pool
    assert result.output.data_ptr() == buffer.data_ptr()
    assert_right(call, (buffer[..., 0], pool))
    assert (buffer[..., 1] == 7).all()


@pytest.mark.parametrize("form", ["packed", "dense", "table"])
def test_decode_out_of_place_returns_the_state_after_every_token(form):
    if form == "table":
        call = make_speculative_call(KDA_DECODE, [2, 2, 2], [2, 1, 3], columns=3, pool_dtype=torch.bfloat16)
    else:
        call = make_call(KDA_DECODE, [2, 2, 2], key_size=24, value_size=20)
    call["slots"][1] = -1
    call["boundaries"][-1] = 5
    call = (call.dense() if form == "dense" else call).but(inplace_final_state=False)
    before = call["pool"].clone()
    (output, states), expected = call.launch(), call.expected()
    assert torch.equal(call["pool"], before)
    assert torch.equal(output, call.but(inplace_final_state=True).run().output)
    assert states.dtype == before.dtype
    assert states.flatten(1).any(1).tolist() == [True, True, False, False, True, form == "dense"]
    assert_output_matches(call, output, expected.output)
    assert_state_matches(call, states, expected.state)


@each([KDA_BOUNDED, GDN_PREFILL])
def test_a_dense_batch_of_whole_chunks(operator):
    assert_right(make_call(operator, [32, 32], **FEW_HEADS).dense())
