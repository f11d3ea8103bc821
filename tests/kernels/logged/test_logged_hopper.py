"""The logged step's Hopper kernel: on such a card itself, and in a simulation of Gluon where there is no GPU.

On a card, it also serves most of the other logged tests.
"""

import math

import pytest
import torch
from far_axes import assert_same_along_every_axis
from gluon_simulator import simulate
from kernel_calls import DEVICE, ON_GPU, indices
from logged_calls import KDA, Server, both_rules, make_logged_step, make_pool, make_tokens, serve_past_a_fold
from odd_tensors import needs_address_space, scattered
from operator_table import assert_same_outcome, copied, tensors_in

import kernlane_kernels
from kernlane_kernels._common.runtime import replay
from kernlane_kernels.logged import _settings

SIZES = {"key_size": 128, "value_size": 128, "heads": 1, "value_heads": 2}
ONE_HEAD = SIZES | {"value_heads": 1}
both_pools = pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    monkeypatch.setattr(replay, "RECORDS", {})
    if not ON_GPU:
        monkeypatch.setattr(_settings, "has_hopper_gluon", lambda device: True)
        simulate(monkeypatch, "kernlane_kernels.logged.hopper", "_kernel", "_device_state", "_device_tiles")


@both_rules
@both_pools
def test_a_log_that_fills_and_folds(rule, pool_dtype):
    serve_past_a_fold(Server(rule, make_pool(1, pool_dtype, **SIZES)), **SIZES)


@both_rules
def test_the_pool_is_written_only_when_a_step_does_not_fit(rule):
    server = Server(rule, make_pool(1, **ONE_HEAD))
    frozen = server.pool.clone()
    for _ in range(2):
        server.step(make_tokens(rule, 8, **ONE_HEAD), [0], [8])
    assert torch.equal(server.pool, frozen)
    server.step(make_tokens(rule, 1, **ONE_HEAD), [0], [1])
    assert not torch.equal(server.pool, frozen)


@both_rules
def test_padding_a_pause_and_entries_that_do_not_stand(rule):
    server = Server(rule, make_pool(3, **ONE_HEAD))
    for tensor in server.log[:3]:
        tensor.fill_(torch.nan)
    server.step(make_tokens(rule, 9, **ONE_HEAD), [2, -1, 1], [4, 2, 3])
    server.step(make_tokens(rule, 1, **ONE_HEAD), [1, 2], [0, 1], accepted=[1, 2])
    server.flush([1, 2])


@both_rules
@pytest.mark.parametrize("lower_bound", [-5.0, None])
def test_raw_gates_and_betas(rule, lower_bound):
    def raw(tokens):
        return tokens | {name: 3 * torch.randn_like(tokens[name]) for name in ("g", "beta")}

    gate = {"compute_gate": True, "a_log": torch.randn(2, device=DEVICE) / 2, "lower_bound": lower_bound}
    gate["g_bias"] = torch.randn(2 * 128 if rule == KDA else 2, device=DEVICE) - 4
    serve_past_a_fold(Server(rule, make_pool(1, **SIZES), **gate, sigmoid_beta=True), change=raw, **SIZES)


@both_rules
def test_a_state_beyond_the_range_of_fp16(rule):
    serve_past_a_fold(Server(rule, make_pool(1, **ONE_HEAD) * 2**20), **ONE_HEAD)


def test_a_query_reads_nothing_of_its_own_key_if_the_two_are_orthogonal():
    step = make_logged_step(KDA, [1], **ONE_HEAD)
    first, second = step["k"].chunk(2, -1)
    step |= {"q": torch.cat([second, -first], -1), "pool": step["pool"] * 0}
    gate = {"compute_gate": True, "a_log": torch.zeros(1, device=DEVICE), "lower_bound": -5.0}
    assert kernlane_kernels.logged_recurrent_kda(**step, **gate).abs().max() < 1e-6


def on_one_key(rule, count, g, beta):
    tokens = make_tokens(rule, count, **ONE_HEAD)
    tokens["k"].zero_()[..., 77] = 1
    tokens["g"].fill_(g)
    tokens["beta"].fill_(beta)
    return tokens | {"q": tokens["k"]}


@both_rules
@pytest.mark.parametrize(("g", "beta"), [(0, 0.9), (-0.5, 0.3), (-math.inf, 1)])
def test_a_repeated_key_with_a_scale_and_no_norm(rule, g, beta):
    server = Server(rule, make_pool(1, **ONE_HEAD), scale=0.3, use_qk_l2norm_in_kernel=False)
    serve_past_a_fold(
        server, change=lambda tokens: on_one_key(rule, tokens["v"].shape[1], g, beta), **ONE_HEAD
    )


@both_rules
def test_a_fold_keeps_more_bits_than_fp16_has(rule):
    """One token writes, behind huge gates, and the others only decay."""
    server = Server(rule, make_pool(1, **ONE_HEAD), use_qk_l2norm_in_kernel=False)
    tokens = on_one_key(rule, 17, -0.07, 0)
    tokens["g"][:, :4], tokens["beta"][:, 3] = -2600, 0.3
    for rows in (slice(0, 8), slice(8, 16), slice(16, 17)):
        server.step({name: tensor[:, rows] for name, tensor in tokens.items()}, [0], [rows.stop - rows.start])
    written = tokens["v"][0, 3, 0].double() * tokens["beta"][0, 3, 0].double() * math.exp(-0.07 * 12)
    torch.testing.assert_close(server.pool[0, 0, :, 77].double(), written, rtol=5e-5, atol=0)


@both_rules
@both_pools
def test_strided_tensors_give_the_same_bits(rule, pool_dtype):
    step = make_logged_step(rule, [3], pool_dtype=pool_dtype, **SIZES)
    step["log"].cursors[..., 1] = 16
    step["out"] = torch.empty_like(step["v"])
    strided = {name: scattered(value, 2) for name, value in step.items() if name != "log"}
    strided["log"] = copied(step)["log"]
    for arguments in (step, strided):
        getattr(kernlane_kernels, rule)(**arguments)
    assert_same_outcome(tensors_in({name: strided[name] for name in step}), tensors_in(step))


if not ON_GPU:  # A card would compile the kernel anew for each axis.

    @needs_address_space(10)
    def test_any_axis_past_32_bits():
        step = make_logged_step(KDA, [1], **ONE_HEAD)
        step["log"].cursors[..., 1] = 16  # So the step folds, and writes to the pool.
        assert_same_along_every_axis(KDA, step | {"num_accepted_tokens": indices([16])})
