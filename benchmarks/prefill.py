"""Rows for the chunked KDA and Gated DeltaNet kernels."""

from functools import partial
from typing import Any

import kernlane_kernels
import kernlane_refs

from . import peers
from .case import Case, Row, offsets_of, size_of
from .delta_inputs import LOWER_BOUND, assert_output_and_state, gdn_inputs, kda_gate, kda_inputs, states

MIXED_LENGTHS = [1300, 547, 2048, 963, 271, 3063]


def shortened(call: partial[Any], fewer: int) -> partial[Any]:
    """The call without its last tokens. Offsets past the end are clamped, so they can stay."""
    return partial(call.func, *(tensor[:, :-fewer].contiguous() for tensor in call.args), **call.keywords)


def kda_prefill(heads: int, lengths: list[int], backend: str = "bounded") -> Case:
    inputs = kda_inputs(sum(lengths), heads)
    a_log, bias = kda_gate(heads)
    state = states(len(lengths), heads)
    options: dict[str, Any] = {
        "initial_state": state,
        "output_final_state": True,
        "cu_seqlens": offsets_of(lengths),
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "use_gate_in_kernel": True,
        "A_log": a_log,
        "dt_bias": bias,
        "state_v_first": True,
    }
    if backend == "bounded":  # the other backend is timed on the gate that needs it, the softplus one
        options |= {"safe_gate": True, "lower_bound": LOWER_BOUND}
    ours = partial(kernlane_kernels.chunk_kda_fwd, *inputs, **options, backend=backend)

    def peer() -> object:
        from fla.ops.kda import chunk_kda

        return chunk_kda(*inputs, **options)

    def check() -> None:
        assert_output_and_state(ours(), kernlane_refs.chunk_kda_fwd(*inputs, **options), inputs.v.dtype)

    return Case(
        ours,
        {"FLA": peer},
        check,
        size_of(*inputs, inputs.v, state, state),
        shortened=partial(shortened, ours),
    )


def gdn_prefill(key_heads: int, heads: int, batch: int, tokens: int) -> Case:
    inputs = gdn_inputs(batch, tokens, key_heads, heads)
    state = states(batch, heads)
    options: dict[str, Any] = {
        "initial_state": state,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    ours = partial(kernlane_kernels.chunk_gated_delta_rule, *inputs, **options)

    def peer() -> object:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return chunk_gated_delta_rule(*inputs, **options)

    def check() -> None:
        assert_output_and_state(
            ours(), kernlane_refs.chunk_gated_delta_rule(*inputs, **options), inputs.v.dtype
        )

    return Case(
        ours,
        {"FLA": peer, **peers.gdn_prefill(inputs, state)},
        check,
        size_of(*inputs, inputs.v, state, state),
        shortened=partial(shortened, ours),
    )


ROWS = [
    Row("KDA prefill, 64 heads, 1 × 8,192", partial(kda_prefill, 64, [8192])),
    Row("KDA prefill, 64 heads, 6 mixed", partial(kda_prefill, 64, MIXED_LENGTHS)),
    Row("KDA prefill, 64 heads, 8 × 1,024", partial(kda_prefill, 64, [1024] * 8)),
    Row("KDA prefill, 16 heads, 1 × 8,192", partial(kda_prefill, 16, [8192])),
    Row("KDA prefill, 16 heads, 1 × 1,024", partial(kda_prefill, 16, [1024])),
    Row("KDA long prefill, 16 heads, 1 × 81,920", partial(kda_prefill, 16, [81_920])),
    Row("KDA general, 64 heads, 1 × 8,192", partial(kda_prefill, 64, [8192], "general")),
    Row("KDA general, 64 heads, 6 mixed", partial(kda_prefill, 64, MIXED_LENGTHS, "general")),
    Row("KDA general, 64 heads, 8 × 1,024", partial(kda_prefill, 64, [1024] * 8, "general")),
    Row("GDN prefill, 4/8 heads, 1 × 512", partial(gdn_prefill, 4, 8, 1, 512)),
    Row("GDN prefill, 4/8 heads, 1 × 8,192", partial(gdn_prefill, 4, 8, 1, 8192)),
    Row("GDN prefill, 16/32 heads, 1 × 8,192", partial(gdn_prefill, 16, 32, 1, 8192)),
    Row("GDN prefill, 16/32 heads, 8 × 1,024", partial(gdn_prefill, 16, 32, 8, 1024)),
]
