"""Rows for the recurrent KDA and Gated DeltaNet kernels."""

from functools import partial
from typing import Any

import torch

import kernlane_kernels
import kernlane_refs

from . import conv_kda, peers
from .case import DEVICE, Case, Row, offsets_of, shuffled_slots, size_of
from .delta_inputs import LOWER_BOUND, assert_output_and_state, gdn_inputs, kda_gate, kda_inputs, states


def kda_decode(requests: int, length: int, heads: int = 64) -> Case:
    inputs = kda_inputs(requests * length, heads)
    a_log, bias = kda_gate(heads)
    pool = states(requests * length, heads)
    offsets, slots, accepted = offsets_of([length] * requests), shuffled_slots(requests * length), None
    if length > 1:
        slots = slots.view(requests, length)
        accepted = torch.randint(1, length + 1, (requests,), dtype=torch.int32, device=DEVICE)
    batch: dict[str, Any] = {
        "cu_seqlens": offsets,
        "ssm_state_indices": slots,
        "num_accepted_tokens": accepted,
    }
    options = inputs._asdict() | batch
    options |= {"sigmoid_beta": True, "compute_gate": True, "a_log": a_log, "g_bias": bias}

    def ours() -> tuple[torch.Tensor, torch.Tensor]:
        return kernlane_kernels.fused_recurrent_kda(**options, initial_state=pool)

    def peer() -> object:
        from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

        return fused_recurrent_kda_fwd(
            *inputs,
            A_log=a_log,
            dt_bias=bias,
            initial_state=pool,
            state_v_first=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            lower_bound=LOWER_BOUND,
            out=peer_output,
            **batch,
        )

    def check() -> None:
        expected = kernlane_refs.fused_recurrent_kda(**options, initial_state=pool.clone())
        assert_output_and_state(ours(), expected)

    peer_output = torch.empty_like(inputs.v)  # without one, the peer spends a launch on zeroing its own
    others = peers.kda_decode(inputs, a_log, bias, pool, length, batch)
    return Case(ours, {"FLA": peer, **others}, check, size_of(*inputs, inputs.v, pool, pool[:requests]))


def gdn_decode(requests: int, key_heads: int = 16, heads: int = 32) -> Case:
    inputs = gdn_inputs(requests, 1, key_heads, heads)
    state = states(requests, heads)
    options: dict[str, Any] = {
        "initial_state": state,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    ours = partial(kernlane_kernels.fused_recurrent_gated_delta_rule, *inputs, **options)

    def peer() -> object:
        from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

        return fused_recurrent_gated_delta_rule(**inputs._asdict(), **options)

    def check() -> None:
        assert_output_and_state(ours(), kernlane_refs.fused_recurrent_gated_delta_rule(*inputs, **options))

    others = peers.gdn_decode(inputs, state)
    return Case(ours, {"FLA": peer, **others}, check, size_of(*inputs, inputs.v, state, state))


ROWS = [
    Row("KDA decode, 1 request", partial(kda_decode, 1, 1)),
    Row("KDA decode, 64 requests", partial(kda_decode, 64, 1)),
    Row("KDA speculative, 32 × 4", partial(kda_decode, 32, 4)),
    Row("KDA speculative, 32 × 8", partial(kda_decode, 32, 8)),
    Row("GDN decode, 64 requests", partial(gdn_decode, 64)),
    *conv_kda.ROWS,
]
