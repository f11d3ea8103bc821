"""Delta-rule inputs that have broken public kernels, each with an answer that needs no reference."""

import math

import pytest
import torch
from kernel_calls import DEVICE, activated, make_call
from kernel_checks import assert_output_matches, assert_state_matches, in_both_packages
from kernel_operators import DELTA_RULE, GDN, GDN_PREFILL, KDA, KDA_BOUNDED, KDA_FUNCTIONAL, each

from kernlane import assert_matches

WITHOUT_BOUND = [operator for operator in DELTA_RULE if operator is not KDA_BOUNDED]


def in_each_precision(operators):
    """A chunked kernel multiplies in the inputs' dtype. A decoder always widens to fp32."""
    return [(operator, torch.float32) for operator in operators] + [
        (operator, torch.bfloat16) for operator in operators if not operator.decodes
    ]


def one_key(operator, tokens, *, g, beta, state=0.0, **options):
    """One sequence and one head with q = k = e0, at scale 1."""
    call = make_call(operator, [tokens], slots=[0], pool_size=1, heads=1, value_heads=1, **options)
    e0 = torch.zeros_like(call["q"])
    e0[..., 0] = 1
    call["pool"].fill_(state)
    return activated(call, g, beta).but(q=e0, k=e0, normalize=False, scale=1.0)


def with_any_gate(call):
    return call.but(lower_bound=None) if call.operator.family == "kda" else call


@pytest.mark.parametrize(
    ("operator", "dtype", "g"),
    [(*case, -5) for case in in_each_precision(DELTA_RULE)]
    + [(*case, g) for case in in_each_precision(WITHOUT_BOUND) for g in (-6, -2600, -math.inf)],
    ids=str,
)
@in_both_packages
def test_steep_decay_overflows_nothing(operator, g, dtype, package):
    call = one_key(operator, 64, g=g, beta=1, dtype=dtype)
    call = call if g == -5 else with_any_gate(call)
    assert_output_matches(call, call.run(package).output, call["v"])


@pytest.mark.parametrize(("operator", "dtype"), in_each_precision(WITHOUT_BOUND), ids=str)
@in_both_packages
# The last pair sums to halfway between two fp32 numbers.
@pytest.mark.parametrize(("steep", "huge"), [(32, -2600), (9, -2600), (14, -100 - 2**-15)])
def test_a_small_decay_is_not_lost_after_a_huge_one(operator, dtype, package, steep, huge):
    """The last steep token writes a one, which 32 gentle tokens then only decay."""
    call = with_any_gate(one_key(operator, steep + 32, g=-0.001, beta=0, dtype=dtype))
    call["g"][:steep], call["beta"][:steep], call["v"][:] = huge, 1, 1
    output, state = call.run(package)
    decay = torch.exp(-0.001 * torch.arange(1, 33, dtype=torch.float64))
    assert_output_matches(call, output[steep:, 0, 0], decay)
    assert_state_matches(call, state[0, 0, 0, 0], torch.tensor(0.968507))


def test_a_gate_too_small_for_an_fp32_running_sum_still_decays():
    """Inside one chunk, twelve huge gates take the sum past −1,024, where fp32 has steps of 1.2e-4."""
    call = one_key(GDN_PREFILL, 16, g=-5e-5, beta=0, dtype=torch.float32)
    call["g"][:12], call["beta"][:12], call["v"][:] = -2600, 1, 1
    decay = torch.exp(-5e-5 * torch.arange(1, 5, dtype=torch.float64))
    assert_matches(call.run().output[12:, 0, 0], decay, rtol=1e-5, atol=0, norm=1e-5)


@pytest.mark.parametrize(("operator", "dtype"), in_each_precision(DELTA_RULE), ids=str)
@in_both_packages
@pytest.mark.parametrize("beta", [1, 0.99])
def test_one_key_repeated_without_decay_is_a_moving_average(operator, dtype, package, beta):
    call = one_key(operator, 64, g=0, beta=beta, dtype=dtype)
    beta = call["beta"][0, 0].item()
    position = torch.arange(64, dtype=torch.float64, device=DEVICE)
    weights = (beta * (1 - beta) ** (position[:, None] - position).abs()).tril()
    output, average = call.run(package).output[:, 0], weights @ call["v"][:, 0].double()
    if dtype == torch.bfloat16:
        # A chunk adds up its rounded differences v_t − v_(t−1), so a repeated key has a bound of its own.
        assert_matches(output, average, atol=4e-2 * average.abs().max().item(), norm=4e-2)
    else:
        assert_output_matches(call, output, average)


@pytest.mark.parametrize(
    ("operator", "raw", "a_log", "lower_bound", "g"),
    [(operator, 0, 0, -5.0, -2.5) for operator in KDA]
    + [
        (operator, raw, a_log, None, g)
        for operator in KDA
        if operator in WITHOUT_BOUND
        # A state decayed by e^-100 says little, so the last case scales the same softplus back to -1.
        for raw, a_log, g in [(0, 0, -math.log(2)), (100, math.log(0.01), -1)]
    ],
    ids=str,
)
@in_both_packages
def test_the_value_of_a_raw_gate(operator, raw, a_log, lower_bound, g, package):
    call = make_call(operator, [1], slots=[0], pool_size=1, dtype=torch.float32).but(lower_bound=lower_bound)
    for role, value in {"g": raw, "a_log": a_log, "g_bias": 0, "beta": -1e4, "pool": 1}.items():
        call[role].fill_(value)
    assert_state_matches(call, call.run(package).state, torch.full_like(call["pool"], math.exp(g)))


@pytest.mark.parametrize(
    ("operator", "keys_first"),
    [(operator, False) for operator in DELTA_RULE]
    + [(operator, True) for operator in [*GDN, KDA_FUNCTIONAL]],
    ids=str,
)
@pytest.mark.parametrize(("key_size", "value_size", "tokens"), [(16, 16, 1), (64, 32, 130)])
@in_both_packages
def test_the_state_is_not_transposed(operator, keys_first, key_size, value_size, tokens, package):
    call = one_key(operator, tokens, g=0, beta=0, key_size=key_size, value_size=value_size)
    call["pool"][0, 0, 1, 0] = 1  # Key e0 maps to value e1.
    if keys_first:
        call = call.but(pool=call["pool"].mT.contiguous(), state_v_first=False)
    output, state = call.run(package)
    e1 = torch.zeros_like(output)
    e1[..., 1] = 1
    assert_output_matches(call, output, e1)
    assert_state_matches(call, state, call["pool"])


@each(DELTA_RULE)
def test_fp32_inputs_keep_their_low_bits(operator):
    """TF32 would round 1 + 2^-12 to 1 in each product."""
    fine = 1 + 2**-12
    call = one_key(operator, 40, g=0, beta=0.5, state=fine, dtype=torch.float32)
    call = call.but(q=call["q"] * fine, k=call["k"] * fine, v=torch.full_like(call["v"], 4 * fine))
    # Along e0 the state goes from `fine` towards v / k = 4, closing beta · k² of the gap at each token.
    gap = (1 - 0.5 * fine**2) ** torch.arange(1, 41, dtype=torch.float64)
    assert_output_matches(call, call.run().output[:, 0, 0], fine * (4 + (fine - 4) * gap))


@each(DELTA_RULE)
def test_one_token_decays_the_state_once(operator):
    call = one_key(operator, 1, g=math.log(0.5), beta=0, state=1)
    assert_state_matches(call, call.launch().state, torch.full_like(call["pool"], 0.5))


@each([KDA_BOUNDED, GDN_PREFILL])
def test_erasing_a_large_memory_leaves_a_small_one_beside_it(operator):
    """The state reads 2048 and the chunk's writes −2047.5, which fp16 does not hold."""
    call = one_key(operator, 2, g=0, beta=1, dtype=torch.float16)
    call = call.but(q=call["q"] + call["q"].roll(1, -1))
    call["k"][1] = call["k"][0].roll(1, -1)
    call["pool"][..., 0], call["v"][0], call["v"][1] = 2048, 0, 0.5
    assert_output_matches(call, call.run().output, call["v"])
