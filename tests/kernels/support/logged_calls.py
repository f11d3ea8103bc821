"""Random logged steps, and a server that holds them against decoding one token at a time."""

from itertools import accumulate

import pytest
import torch
from kernel_calls import DEVICE, Sizes, indices

import kernlane_kernels
import kernlane_refs
from kernlane import assert_matches

KDA, GDN = "logged_recurrent_kda", "logged_recurrent_gated_delta_rule"
PER_TOKEN = ("q", "k", "v", "g", "beta")

both_rules = pytest.mark.parametrize("rule", [KDA, GDN], ids=["kda", "gdn"])


def make_tokens(rule, count, dtype=torch.bfloat16, decay=0.1, **sizes):
    """Activated gates, of about −`decay`, and activated betas."""
    size = Sizes(**sizes)
    q, k = torch.randn(2, 1, count, size.heads, size.key_size, device=DEVICE).to(dtype)
    v = torch.randn(1, count, size.value_heads, size.value_size, device=DEVICE).to(dtype)
    channels = [size.key_size] if rule == KDA else []
    g = -2 * decay * torch.rand(*v.shape[:3], *channels, device=DEVICE)
    return {"q": q, "k": k, "v": v, "g": g, "beta": torch.rand(v.shape[:3], device=DEVICE).to(dtype)}


def make_pool(slots, dtype=torch.float32, **sizes):
    size = Sizes(**sizes)
    return torch.randn(slots, size.value_heads, size.value_size, size.key_size, device=DEVICE).to(dtype)


def make_logged_step(rule, lengths, slots=None, pool_dtype=torch.float32, dtype=torch.bfloat16, **sizes):
    """The arguments of a packed step on an empty log, with one slot to spare."""
    pool = make_pool(len(lengths) + 1, pool_dtype, **sizes)
    return make_tokens(rule, sum(lengths), dtype, **sizes) | {
        "pool": pool,
        "log": kernlane_kernels.decode_log(pool, channel_gate=rule == KDA),
        "ssm_state_indices": indices(range(len(lengths), 0, -1) if slots is None else slots),
        "cu_seqlens": indices([0, *accumulate(lengths)]),
    }


def make_flush(requests, **sizes):
    """The arguments of a flush, with three drafts in each slot."""
    pool = make_pool(2 * requests + 1, **sizes)  # Triton compiles anew for a multiple of 16 slots.
    log = kernlane_kernels.decode_log(pool, channel_gate=True)
    for entries in log[:3]:
        entries.uniform_(-0.1, 0)
    log.cursors[..., 1] = 3
    return {"pool": pool, "log": log, "ssm_state_indices": indices(range(requests, 0, -1))}


def recurrence(tokens, state, **options):
    """The float64 outputs of one sequence, and its state after each token."""
    q, k, v, g, beta = (tokens[name].double() for name in PER_TOKEN)
    if g.ndim == 3:
        g = g[..., None].expand(*g.shape, k.shape[-1])
        if options.get("g_bias") is not None:
            options["g_bias"] = options["g_bias"].repeat_interleave(k.shape[-1])
        options.setdefault("lower_bound", None)
    return kernlane_refs.fused_recurrent_kda(
        q, k, v, g, beta, initial_state=state.double()[None], inplace_final_state=False, **options
    )


def tolerance(*dtypes):
    """fp32 gathers the rounding of many tokens. TF32 would be off by 5e-4."""
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return {torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[coarsest]


def assert_within(actual, expected, bound, name):
    peak = expected.abs().max().item()
    assert_matches(actual, expected, rtol=bound, atol=bound * peak, norm=bound, name=name)


class Server:
    """A pool and its log. Each step and flush is checked against the recurrence, which knows of no log."""

    def __init__(self, rule, pool, package=kernlane_kernels, **options):
        self.rule, self.pool, self.package, self.options = rule, pool, package, options
        self.log = package.decode_log(pool, channel_gate=rule == KDA)
        # For each slot, the true state after each token of its last step.
        self.drafts = [[state] for state in pool.double()]
        self.bound = tolerance(pool.dtype)

    def step(self, tokens, slots, lengths, accepted=None):
        offsets = [0, *accumulate(lengths)]
        batch = indices(slots), indices(offsets), None if accepted is None else indices(accepted)
        output = getattr(self.package, self.rule)(
            *tokens.values(), self.pool, self.log, *batch, **self.options
        )
        self.bound = max(self.bound, tolerance(tokens["v"].dtype))
        expected = torch.zeros_like(output, dtype=torch.float64)
        for n, slot in enumerate(slots):
            if slot >= 0 and lengths[n]:
                rows = slice(offsets[n], offsets[n + 1])
                own = {name: tensor[:, rows] for name, tensor in tokens.items()}
                state = self._kept(slot, accepted and accepted[n])
                expected[:, rows], self.drafts[slot] = recurrence(own, state, **self.options)
        if expected.any():
            assert_within(output, expected, self.bound, "output")
        assert not output[(expected == 0).flatten(2).all(2)].any(), "padded rows must be zero"
        return output

    def flush(self, slots, accepted=None):
        counts = None if accepted is None else indices(accepted)
        self.package.flush_decode_log(self.pool, self.log, indices(slots), counts)
        for n, slot in enumerate(slots):
            if slot >= 0:
                self.drafts[slot] = [self._kept(slot, accepted and accepted[n])]
                assert_within(self.pool[slot], self.drafts[slot][0], self.bound, "state")
                assert not self.log.cursors[slot].any()

    def prefill(self, tokens, slot):
        """Another operator takes over a flushed slot."""
        self.drafts[slot] = recurrence(tokens, self.drafts[slot][0])[1][-1:]
        chunked = self.package.chunk_kda_fwd if self.rule == KDA else self.package.chunk_gated_delta_rule
        options = dict.fromkeys(("output_final_state", "use_qk_l2norm_in_kernel", "state_v_first"), True)
        self.pool[slot] = chunked(**tokens, initial_state=self.pool[slot][None], **options)[1][0]

    def _kept(self, slot, count):
        drafts = self.drafts[slot]
        return drafts[-1 if count is None else min(max(count, 1), len(drafts)) - 1]


def serve_past_a_fold(server, dtype=torch.bfloat16, change=lambda tokens: tokens, **sizes):
    """The last step finds 13 entries standing, so its 4 tokens do not fit."""
    frozen = server.pool.clone()
    for length, accepted in [(8, None), (8, [7]), (4, [6])]:
        server.step(change(make_tokens(server.rule, length, dtype, **sizes)), [0], [length], accepted)
    assert not torch.equal(server.pool, frozen), "no step folded"
    server.flush([0], [2])
