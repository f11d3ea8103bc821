"""A call that cannot be right raises ValueError, names the argument, and leaves the pool alone."""

import pytest
import torch
from kernel_calls import FEW_HEADS, ON_GPU, activated, indices, make_call, make_speculative_call
from kernel_checks import assert_right, assert_same_bits
from kernel_operators import (
    CONV,
    CONV_UPDATE,
    DECODERS,
    GDN_DECODE,
    KDA_DECODE,
    KDA_EXTEND,
    OPERATORS,
    POOLED,
    each,
)

DELTA_RULE_CALLS = [operator for operator in OPERATORS if operator not in CONV]
KDA_CALLS = [operator for operator in OPERATORS if operator.family == "kda"]


def assert_refused(call, blamed, **overrides):
    """`blamed` is the role or the name of the argument at fault, or a pattern for several."""
    before = None if call["pool"] is None else call["pool"].clone()
    with pytest.raises(ValueError, match=rf"\b({call.operator.names.get(blamed, blamed)})\b") as refusal:
        call.launch(**overrides)
    assert before is None or torch.equal(call["pool"], before)
    return str(refusal.value)


def fullest_call(operator):
    """A small call, and each tensor that the operator takes by its name."""
    if operator.decodes:
        call = make_speculative_call(operator, [2, 1], [1, 1], columns=2)
    else:
        call = make_call(operator, [2, 1])
    if operator.function == "chunk_kda":
        call = call.but(has_initial_state=indices([True, False], torch.bool))
    return call, {name: value for name, value in call.arguments().items() if isinstance(value, torch.Tensor)}


@each(OPERATORS)
def test_a_wrong_dtype_in_any_tensor(operator):
    call, tensors = fullest_call(operator)
    for name, tensor in tensors.items():
        assert "float64" in assert_refused(call, name, **{name: tensor.double()})


@each(OPERATORS)
def test_a_wrong_rank_in_any_tensor(operator):
    call, tensors = fullest_call(operator)
    for name, tensor in tensors.items():
        assert_refused(call, name, **{name: tensor.expand(2, 2, *tensor.shape)})


@each(OPERATORS)
def test_any_tensor_on_another_device(operator):
    call, tensors = fullest_call(operator)
    elsewhere = "cpu" if ON_GPU else "meta"
    for name, tensor in tensors.items():
        assert elsewhere in assert_refused(call, name, **{name: tensor.to(elsewhere)})


@each(OPERATORS)
def test_any_tensor_that_requires_grad(operator):
    call, tensors = fullest_call(operator)
    tracked = {
        name: tensor.clone().requires_grad_()
        for name, tensor in tensors.items()
        if tensor.is_floating_point()
    }
    for name, tensor in tracked.items():
        assert "grad" in assert_refused(call, name, **{name: tensor})
    with torch.no_grad():
        assert_right(call, call.launch(**tracked))


@each(OPERATORS)
def test_any_tensor_that_is_one_short(operator):
    call, tensors = fullest_call(operator)
    # The rest of these sets a size instead of having to fit one.
    free = {"x", "q", "v", "weight", operator.names["boundaries"], operator.names["pool"]}
    for name in sorted(tensors.keys() - free):
        tensor = tensors[name]
        axes = [0] if name == operator.names["slots"] else range(tensor.ndim)
        for axis in axes:
            assert_refused(call, name, **{name: tensor.narrow(axis, 0, tensor.shape[axis] - 1)})


@each(OPERATORS)
def test_a_pool_of_the_wrong_shape(operator):
    call = make_call(operator)
    for pool in (call["pool"][:, 1:], call["pool"][:, :, 1:], call["pool"][..., 1:]):
        assert_refused(call.but(pool=pool), "pool")


@each([operator for operator in OPERATORS if operator is not KDA_EXTEND])
def test_fewer_states_than_requests_without_indices(operator):
    call = make_call(operator)
    assert_refused(call.but(pool=call["pool"][:2], slots=None), "pool")


@each(CONV)
def test_conv_options(operator):
    call = make_call(operator)
    assert "relu" in assert_refused(call.but(activation="relu"), "activation")
    assert_refused(call.but(weight=call["weight"][1:]), "weight|x")
    for width in (1, 8):
        assert_refused(make_call(operator, width=width), "weight")


@each(DELTA_RULE_CALLS)
def test_delta_rule_sizes(operator):
    for size in (15, 257):
        assert str(size) in assert_refused(make_call(operator, key_size=size), "q|k")
        assert str(size) in assert_refused(make_call(operator, value_size=size), "v")
    assert_refused(make_call(operator, heads=2, value_heads=3), "q|v")
    call = make_call(operator)
    assert_refused(call.but(v=call["v"][1:]), "v")


@each(DELTA_RULE_CALLS)
def test_packed_sequences_need_a_batch_of_one(operator):
    call = make_call(operator, [2, 2])
    assert_refused(call.dense().but(boundaries=call["boundaries"]), "boundaries")


@each([operator for operator in DELTA_RULE_CALLS if operator in POOLED])
def test_indices_need_a_pool(operator):
    assert_refused(make_call(operator).but(pool=None), "pool")


@each([operator for operator in KDA_CALLS if operator.names["raw_gate"]])
def test_a_raw_gate_needs_its_rate(operator):
    assert_refused(make_call(operator).but(a_log=None), "a_log")


@each(KDA_CALLS)
def test_a_lower_bound_above_zero(operator):
    assert_refused(make_call(operator).but(lower_bound=1.0), "lower_bound")


@pytest.mark.parametrize(
    ("operator", "name", "value"),
    [
        (KDA_DECODE, "scale", float("nan")),
        (GDN_DECODE, "scale", "auto"),
        (KDA_EXTEND, "lower_bound", "-5"),
        (KDA_DECODE, "null_block_id", 1.5),
        (GDN_DECODE, "use_qk_l2norm_in_kernel", torch.tensor([0, 2])),
        (CONV_UPDATE, "activation", torch.tensor([0, 2])),
        (CONV_UPDATE, "max_query_len", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_of_the_wrong_kind(operator, name, value):
    assert_refused(make_call(operator), name, **{name: value})


def test_an_output_buffer_of_the_wrong_shape():
    call = make_call(KDA_DECODE)
    assert_refused(call.but(out=torch.zeros_like(call["v"])[None, 1:]), "out")


@each([KDA_DECODE, GDN_DECODE])
def test_accepted_counts_need_indices(operator):
    assert_refused(make_call(operator, pool_size=3).but(slots=None, accepted=indices([1, 1, 1])), "accepted")


@each(DECODERS)
def test_more_drafts_than_there_is_room_for(operator):
    call = make_speculative_call(operator, [3, 3], [1, 1], columns=2)
    assert_refused(call.dense(), "conv_state|ssm_state_indices")
    assert_refused(call.but(validate_data=True), "conv_state|ssm_state_indices|query_start_loc|cu_seqlens")
    if operator is CONV_UPDATE:
        assert_refused(call.but(max_query_len=3), "conv_state|max_query_len")


@each(OPERATORS)
def test_validation_passes_good_data_unchanged(operator):
    call = make_call(operator, [2, 0, 1, 1], slots=[2, 1, -1, -1], **FEW_HEADS)
    assert_same_bits(call.but(validate_data=True).run(), call.run())


@each(OPERATORS)
@pytest.mark.parametrize(
    "boundaries", [[0, 3, 2], [0, 2, 5], [-1, 2, 4]], ids=["falling", "past the end", "negative"]
)
def test_validation_refuses_bad_boundaries(operator, boundaries):
    assert_refused(
        make_call(operator, [2, 2]).but(boundaries=indices(boundaries), validate_data=True), "boundaries"
    )


@each(POOLED)
def test_validation_refuses_a_slot_shared_by_two_requests(operator):
    assert_refused(make_call(operator, [1, 1], slots=[1, 1]).but(validate_data=True), "slots")


@each(DELTA_RULE_CALLS)
@pytest.mark.parametrize(("role", "value"), [("g", 0.5), ("beta", 2.5), ("beta", -0.5)])
def test_validation_refuses_activated_values_out_of_range(operator, role, value):
    call = activated(make_call(operator, [2]), g=-0.1, beta=0.5).but(validate_data=True)
    call[role][1, 0] = value
    assert_refused(call, role)
