"""What engines ask of a decode step: raw gates, one packed projection, their own buffers, extreme values."""

import math

import pytest
import torch
from kernel_calls import FEW_HEADS, ON_GPU, activated, make_call, make_speculative_call, normal, uniform
from kernel_checks import assert_right, assert_same_bits, in_both_packages
from kernel_operators import GDN_DECODE, KDA_DECODE, each

from kernlane import assert_matches

DELTA_RULES = [KDA_DECODE, GDN_DECODE]


def with_raw_gates(call):
    if call.operator is KDA_DECODE:
        return call
    tokens, heads = call["g"].shape
    g, beta = normal(2, tokens, heads).to(call["g"].dtype)
    layer = {"A_log": uniform(-2, 1, heads), "dt_bias": uniform(-4, 1, heads)}
    return call.but(g=g, beta=beta, **layer, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True)


@pytest.mark.parametrize("changes", [{}, {"dt_bias": None}], ids=["bias", "no bias"])
def test_gdn_with_raw_gates(changes):
    assert_right(with_raw_gates(make_call(GDN_DECODE, slots=[2, -1, 1])).but(**changes))


def test_gdn_with_raw_gates_when_speculating():
    assert_right(with_raw_gates(make_speculative_call(GDN_DECODE, [3, 1], [2, 3], columns=3)))


@in_both_packages
@pytest.mark.parametrize(("raw", "rate", "decay"), [(0, 1, 0.5), (100, 0.01, 1 / math.e), (-100, 1, 1)])
def test_the_decay_of_a_raw_gdn_gate(package, raw, rate, decay):
    call = with_raw_gates(make_call(GDN_DECODE, [1], slots=[0], pool_size=1, **FEW_HEADS))
    for role, value in {"g": raw, "A_log": math.log(rate), "dt_bias": 0, "k": 0, "pool": 1}.items():
        call[role].fill_(value)
    assert_matches(call.run(package).state, torch.full_like(call["pool"], decay))


@each(DELTA_RULES)
@in_both_packages
def test_beta_scale_multiplies_the_sigmoid(operator, package):
    call = with_raw_gates(make_call(operator, [3], **FEW_HEADS))
    call["beta"].zero_()
    flag = "raw_beta" if operator is KDA_DECODE else "use_beta_sigmoid_in_kernel"
    doubled = call.but(beta_scale=2.0).run(package)
    assert_right(call.but(beta=call["beta"] + 1, **{flag: False}), doubled)
    if package.__name__ == "kernlane_kernels":
        with pytest.raises(ValueError, match=r"beta_scale is 2\.0; expected 1"):
            call.but(beta_scale=2.0, **{flag: False}).run()
        with pytest.raises(ValueError, match=r"beta_scale is 3\.0; expected 0 to 2"):
            call.but(beta_scale=3).run()


@each(DELTA_RULES)
def test_views_of_one_packed_projection_decode_into_a_buffer(operator):
    call = with_raw_gates(make_call(operator, [1] * 3, slots=[2, -1, 1])).dense()
    parts = {role: call[role].flatten(1) for role in "qkv"}
    pieces = torch.cat([*parts.values()], dim=1).split([part.shape[1] for part in parts.values()], dim=1)
    views = {role: piece.view(call[role].shape) for role, piece in zip(parts, pieces, strict=True)}
    out = torch.full_like(call["v"], 7)[:, None]
    result = call.but(**views, out=out).run()
    assert result.output.data_ptr() == out.data_ptr()
    assert_same_bits(result, call.run())
    assert_right(call, result)


@in_both_packages
@pytest.mark.parametrize("keys_first", [False, True])
def test_kda_leaves_the_initial_state_alone_if_given_a_final_one(package, keys_first):
    call = make_call(KDA_DECODE, [2, 0, 1], pool_size=3, **FEW_HEADS).but(slots=None)
    initial = call["pool"].mT.contiguous().mT if keys_first else call["pool"].clone()
    final = torch.full_like(initial, 7)
    result = call.but(pool=initial, final_state=final).launch(package)
    assert result.state is final
    assert torch.equal(initial, call["pool"])
    assert_right(call, result)


def test_wrong_buffers_and_gates_are_refused():
    kda, gdn = make_call(KDA_DECODE, [1], pool_size=1), with_raw_gates(make_call(GDN_DECODE, [1]))
    for call, message in (
        (kda.but(final_state=kda["pool"].clone()), "ssm_state_indices is given"),
        (kda.but(slots=None, final_state=kda["pool"][..., 1:]), "final_state has shape"),
        (gdn.but(out=gdn["v"]), "out has shape"),
        (gdn.but(A_log=None), "A_log is None"),
        (gdn.but(dt_bias=gdn["dt_bias"][1:]), "dt_bias has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call.launch()


@each(DELTA_RULES)
def test_beta_near_two_with_one_key_that_repeats(operator):
    length = 2048 if ON_GPU else 96
    call = activated(make_call(operator, [length], **FEW_HEADS), g=0, beta=1.9)
    repeated = call["k"][[0] * length]
    assert_right(call.but(q=repeated.clone(), k=repeated, validate_data=True))


@each(DELTA_RULES)
def test_fp16_inputs_with_a_state_entry_beyond_fp16(operator):
    call = activated(make_call(operator, [32], dtype=torch.float16, **FEW_HEADS), g=-0.125, beta=0.5)
    call["pool"][1, :, 3, 5] = 65_536
    assert_right(call)
