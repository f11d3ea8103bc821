"""Whatever a server does with its requests, logged decoding gives what decoding token by token would."""

import random

import pytest
import torch
from kernel_calls import DEVICE, FEW_HEADS, ON_GPU, Sizes, indices
from kernel_checks import in_both_packages
from logged_calls import (
    KDA,
    Server,
    both_rules,
    make_logged_step,
    make_pool,
    make_tokens,
    recurrence,
    serve_past_a_fold,
)

import kernlane_kernels

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@in_both_packages
@both_rules
@pytest.mark.parametrize(("seed", "dtype"), [(0, BF16), (1, FP32), *[(2, BF16), (3, FP32)] * ON_GPU])
def test_any_schedule(package, rule, seed, dtype):
    """Requests draft, are cut short, pause, change rows, are flushed, and go through a prefill."""
    draw, server = random.Random(seed), Server(rule, make_pool(3, **FEW_HEADS), package)
    for _ in range(60 if ON_GPU else 12):
        slots = draw.sample([0, 1, 2, -1], draw.randint(2, 3))
        accepted = draw.choice([None, *[[draw.randint(-1, 9) for _ in slots]] * 3])
        if draw.random() < 0.15:
            server.flush(slots, accepted)
            server.prefill(make_tokens(rule, draw.randint(1, 20), dtype, **FEW_HEADS), max(slots))
        else:
            lengths = [draw.choice([0, 1, 2, 3, 5, 7, 8, 8]) for _ in slots]
            server.step(make_tokens(rule, sum(lengths), dtype, **FEW_HEADS), slots, lengths, accepted)
    server.flush([0, 1, 2])


@both_rules
@pytest.mark.parametrize(("dtype", "pool_dtype"), [(BF16, FP32), (BF16, BF16), (FP16, FP32), (FP32, BF16)])
def test_dtypes(rule, dtype, pool_dtype):
    serve_past_a_fold(Server(rule, make_pool(1, pool_dtype)), dtype)


@both_rules
def test_keys_and_queries_of_different_dtypes(rule):
    server = Server(rule, make_pool(1, **FEW_HEADS))
    serve_past_a_fold(server, FP16, lambda tokens: tokens | {"k": tokens["k"].float()}, **FEW_HEADS)


@both_rules
@pytest.mark.parametrize(("key_size", "value_size"), [(16, 16), (65, 48), (256, 256)])
def test_head_sizes(rule, key_size, value_size):
    sizes = FEW_HEADS | {"key_size": key_size, "value_size": value_size}
    serve_past_a_fold(Server(rule, make_pool(1, **sizes)), **sizes)


@both_rules
@pytest.mark.parametrize(("lower_bound", "biased"), [(-5.0, True), (-20.0, False), (None, True)])
def test_raw_gates_and_betas(rule, lower_bound, biased):
    def raw(tokens):
        return tokens | {name: 3 * torch.randn_like(tokens[name]) for name in ("g", "beta")}

    heads, channels = Sizes.value_heads, Sizes.key_size if rule == KDA else 1
    gate = {"compute_gate": True, "a_log": torch.randn(heads, device=DEVICE) / 2, "lower_bound": lower_bound}
    bias = torch.randn(heads * channels, device=DEVICE) - 2 if biased else None
    serve_past_a_fold(Server(rule, make_pool(1), **gate, g_bias=bias, sigmoid_beta=True), change=raw)


def test_raw_bounded_gates_in_fp32():
    gate = {"compute_gate": True, "a_log": torch.zeros(1, device=DEVICE), "lower_bound": -5.0}
    pool = make_pool(1, value_heads=1)
    gate["g_bias"] = torch.linspace(-8, 0, pool.shape[3], device=DEVICE)
    serve_past_a_fold(Server(KDA, pool, **gate), FP32, heads=1, value_heads=1)


@both_rules
def test_a_paused_request_keeps_its_drafts_whatever_its_count(rule):
    server = Server(rule, make_pool(2, **FEW_HEADS))
    server.step(make_tokens(rule, 4, **FEW_HEADS), [0], [4])
    server.step(make_tokens(rule, 1, **FEW_HEADS), [0, 1], [0, 1], accepted=[1, 1])
    server.flush([0], [3])


@both_rules
def test_a_scale_and_no_norm(rule):
    def short_keys(tokens):
        return tokens | {"k": tokens["k"] / Sizes.key_size**0.5}

    server = Server(rule, make_pool(1, **FEW_HEADS), scale=0.3, use_qk_l2norm_in_kernel=False)
    serve_past_a_fold(server, change=short_keys, **FEW_HEADS)


@in_both_packages
@both_rules
def test_the_pool_is_written_only_when_a_step_does_not_fit(package, rule):
    server = Server(rule, make_pool(1, **FEW_HEADS), package)
    frozen = server.pool.clone()
    for length, accepted in [(8, None), (8, [7]), (1, [8])]:
        server.step(make_tokens(rule, length, **FEW_HEADS), [0], [length], accepted)
    assert torch.equal(server.pool, frozen)
    server.step(make_tokens(rule, 1, **FEW_HEADS), [0], [1])
    assert not torch.equal(server.pool, frozen)


@both_rules
def test_zeroing_a_slots_rows_empties_its_log(rule):
    server = Server(rule, make_pool(1, **FEW_HEADS))
    server.step(make_tokens(rule, 4, **FEW_HEADS), [0], [4])
    for tensor in server.log:
        tensor[0].zero_()
    server.drafts[0] = server.pool.double()
    server.step(make_tokens(rule, 2, **FEW_HEADS), [0], [2], accepted=[3])


@both_rules
def test_a_dense_batch_is_the_packed_one(rule):
    function, packed = getattr(kernlane_kernels, rule), make_logged_step(rule, [3, 3], **FEW_HEADS)
    dense = {name: packed[name].unflatten(1, (2, 3))[0] for name in ("q", "k", "v", "g", "beta")}
    fresh = {"log": kernlane_kernels.decode_log(packed["pool"], rule == KDA), "cu_seqlens": None}
    assert torch.equal(function(**packed | dense | fresh).flatten(), function(**packed).flatten())


@both_rules
def test_a_requests_bits_do_not_depend_on_its_batch(rule):
    pool = make_pool(2, **FEW_HEADS)
    alone, together = Server(rule, pool.clone()), Server(rule, pool)
    for _ in range(3):
        tokens = make_tokens(rule, 10, **FEW_HEADS)
        own = alone.step({name: tensor[:, 3:] for name, tensor in tokens.items()}, [1], [7])
        assert torch.equal(together.step(tokens, [0, 1], [3, 7])[:, 3:], own)
    for server in (alone, together):
        server.flush([1])
    assert torch.equal(alone.pool[1], together.pool[1])


@pytest.mark.parametrize("pool_dtype", [FP32, BF16])
def test_a_slots_log_is_smaller_than_its_state(pool_dtype):
    pool = torch.zeros(1, 2, 128, 128, dtype=pool_dtype, device=DEVICE)
    assert sum(tensor.nbytes for tensor in kernlane_kernels.decode_log(pool)) < 0.38 * pool.nbytes


def long_errors(rule, dtype, pool_dtype, decode):
    """The relative errors of the last 256 outputs and the final state, after 4,096 tokens of slow decay."""
    torch.manual_seed(0)
    tokens = make_tokens(rule, 4096, dtype, decay=0.001, heads=1, value_heads=1)
    pool = make_pool(1, pool_dtype, value_heads=1)
    expected, states = recurrence(tokens, pool[0])
    outputs = decode(rule, tokens, pool)
    pairs = (outputs[:, -256:], expected[:, -256:]), (pool[0], states[-1])
    return [((actual - right).norm() / right.norm()).item() for actual, right in pairs]


def with_the_log(rule, tokens, pool):
    """Each step drafts four tokens, of which one to four are kept."""
    log, slots, outputs = kernlane_kernels.decode_log(pool, rule == KDA), indices([0]), []
    start, kept, total = 0, 1, tokens["v"].shape[1]
    while start < total:
        drafts = (tensor[:, start : start + 4] for tensor in tokens.values())
        output = getattr(kernlane_kernels, rule)(*drafts, pool, log, slots, None, indices([kept]))
        kept = 1 + len(outputs) % 4
        outputs.append(output[:, :kept])
        start += kept
    kernlane_kernels.flush_decode_log(pool, log, slots, indices([kept]))
    return torch.cat(outputs, 1)


def token_by_token(rule, tokens, pool):
    q, k, v, g, beta = tokens.values()
    g = g if rule == KDA else g[..., None].expand_as(k)
    steps = zip(*(tensor.split(1, 1) for tensor in (q, k, v, g, beta)), strict=True)
    call = {"initial_state": pool, "ssm_state_indices": indices([0])}
    return torch.cat([kernlane_kernels.fused_recurrent_kda(*step, **call)[0] for step in steps], 1)


@pytest.mark.requires(gpu=True)
@both_rules
@pytest.mark.parametrize(
    ("dtype", "bounds"), [(BF16, (4e-3, 2e-3)), (FP32, (1e-4, 1e-4))], ids=["bf16", "fp32"]
)
def test_a_long_output_stays_accurate(rule, dtype, bounds):
    output_error, state_error = long_errors(rule, dtype, FP32, with_the_log)
    assert output_error <= bounds[0]
    assert state_error <= bounds[1]


@pytest.mark.requires(gpu=True)
@both_rules
def test_a_bf16_pool_drifts_no_more_than_without_the_log(rule):
    logged, plain = (long_errors(rule, BF16, BF16, decode) for decode in (with_the_log, token_by_token))
    assert logged[0] <= plain[0]
    assert logged[1] <= plain[1]
