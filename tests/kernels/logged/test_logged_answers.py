"""Inputs of the kinds that have broken other kernels, with answers worked out by hand."""

import math

import pytest
import torch
from kernel_calls import DEVICE, FEW_HEADS, Sizes, indices
from kernel_checks import in_both_packages
from logged_calls import KDA, Server, assert_within, both_rules, make_pool, make_tokens

import kernlane_kernels

SIZES = {"heads": 1, "value_heads": 1}
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])


def on_one_key(rule, count, g, beta, dtype=torch.float32):
    """Every key and query is the first unit vector."""
    tokens = make_tokens(rule, count, dtype, **SIZES)
    tokens["k"].zero_()[..., 0] = 1
    tokens["g"].fill_(g)
    tokens["beta"].fill_(beta)
    return tokens | {"q": tokens["k"]}


def plain_server(rule, package, **options):
    pool = make_pool(1, **SIZES).zero_()
    return Server(rule, pool, package, scale=1.0, use_qk_l2norm_in_kernel=False, **options)


@in_both_packages
@both_rules
@both_dtypes
@pytest.mark.parametrize("g", [0, -5, -2600, -math.inf])
def test_a_repeated_key_recalls_its_latest_value_at_any_decay(package, rule, dtype, g):
    server = plain_server(rule, package)
    for _ in range(3):
        tokens = on_one_key(rule, 8, g, 1, dtype)
        assert_within(server.step(tokens, [0], [8]), tokens["v"], server.bound, "output")


@both_rules
@pytest.mark.parametrize(("beta", "bound"), [(0.99, 1e-2), (1.9, 4e-2)])
def test_a_repeated_key_with_a_strong_beta(rule, beta, bound):
    server, key = Server(rule, make_pool(1, **SIZES)), make_tokens(rule, 1, **SIZES)["k"]
    server.bound = bound
    for _ in range(12):
        keys = key.expand(1, 8, 1, -1)
        server.step(on_one_key(rule, 8, 0, beta, torch.bfloat16) | {"q": keys, "k": keys}, [0], [8])
    server.flush([0])


@in_both_packages
@both_rules
@both_dtypes
def test_a_small_gate_is_not_lost_behind_a_huge_one(package, rule, dtype):
    server, tokens = plain_server(rule, package), on_one_key(rule, 16, -0.001, 0, dtype)
    tokens["g"][:, :4], tokens["beta"][:, 3], tokens["v"][:] = -2600, 1, 1
    for rows in (slice(8), slice(8, 16)):
        server.step({name: tensor[:, rows] for name, tensor in tokens.items()}, [0], [8])
    server.flush([0])
    assert server.pool[0, 0, 0, 0].item() == pytest.approx(math.exp(-0.012), abs=2e-5)


@in_both_packages
@both_rules
@pytest.mark.parametrize(("raw", "lower_bound", "g"), [(0, -5.0, -2.5), (0, None, -0.6931), (80, None, -80)])
def test_a_raw_gate(package, rule, raw, lower_bound, g):
    pool = make_pool(1, **SIZES).fill_(1)
    log, slots = package.decode_log(pool, rule == KDA), indices([0])
    gate = {"compute_gate": True, "a_log": torch.zeros(1, device=DEVICE), "lower_bound": lower_bound}
    getattr(package, rule)(*on_one_key(rule, 1, raw, 0).values(), pool, log, slots, **gate)
    package.flush_decode_log(pool, log, slots)
    torch.testing.assert_close(pool.log(), torch.full_like(pool, g), rtol=1e-4, atol=0)


@in_both_packages
@both_rules
def test_the_pool_has_values_down_and_keys_across(package, rule):
    server = plain_server(rule, package)
    server.pool[0, 0, 1, 0] = server.drafts[0][0][0, 1, 0] = 1
    output = server.step(on_one_key(rule, 1, 0, 0), [0], [1])
    assert output.flatten().tolist() == [0, 1] + [0] * (Sizes.value_size - 2)


@both_rules
def test_fp32_is_not_rounded_to_tf32(rule):
    server = plain_server(rule, kernlane_kernels)
    for _ in range(3):
        tokens = on_one_key(rule, 8, 0, 0.5)
        tokens["v"].fill_(1 + 2**-12)
        output = server.step(tokens, [0], [8])
    torch.testing.assert_close(output, tokens["v"], rtol=2e-5, atol=0)


@both_rules
def test_an_fp32_state_is_not_read_as_tf32(rule):
    server = plain_server(rule, kernlane_kernels)
    server.pool[..., 0] = server.drafts[0][0][..., 0] = 1 + 2**-12
    output = server.step(on_one_key(rule, 1, 0, 0), [0], [1])
    torch.testing.assert_close(output, torch.full_like(output, 1 + 2**-12), rtol=2e-5, atol=0)


@both_rules
def test_a_state_beyond_the_range_of_fp16_inputs(rule):
    pool = make_pool(1, **FEW_HEADS)
    pool[0, 0, 0, 0] = 65536
    server = Server(rule, pool)
    for _ in range(3):
        server.step(make_tokens(rule, 8, torch.float16, **FEW_HEADS), [0], [8])
    server.flush([0])
