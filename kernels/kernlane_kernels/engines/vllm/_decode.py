"""vLLM's token-by-token delta rules. They update a pool, or return the state after every token."""

from typing import Any

from torch import Tensor

from .._delta_rule import (
    SOFTPLUS_THRESHOLD,
    RawGate,
    count_requests,
    first_rows,
    gates_by_token,
    ones_by_head,
    packed_step,
    pooled_step,
)
from .._fallback import require_defaults

NULL_BLOCK = 0


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = SOFTPLUS_THRESHOLD,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """a and b are the raw gate and beta. `beta` and `threshold` belong to the softplus."""
    require_defaults(beta=(beta, 1.0), threshold=(threshold, SOFTPLUS_THRESHOLD))
    return _step(
        *(q, k, v, *gates_by_token(a, b, k, v, is_kda)),
        *(initial_state, cu_seqlens, ssm_state_indices, num_accepted_tokens),
        scale=scale,
        in_place=inplace_final_state,
        normalize=use_qk_l2norm_in_kernel,
        gate=RawGate(A_log, dt_bias),
        raw_beta=True,
        beta_scale=beta_scale,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    return _step(
        *(q, k, v, g, beta, initial_state, cu_seqlens, ssm_state_indices, num_accepted_tokens),
        scale=scale,
        in_place=inplace_final_state,
        normalize=use_qk_l2norm_in_kernel,
    )


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """`out` is [N, 1, HV, V]."""
    return packed_step(
        *(mixed_qkv, a, b, initial_state, ssm_state_indices),
        kda=False,
        gate=RawGate(A_log, dt_bias),
        scale=scale,
        normalize=use_qk_l2norm_in_kernel,
        out=out,
        null_block_id=NULL_BLOCK,
    )


def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    state_indices: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output is [1, N, HV, V]."""
    output, pool = packed_step(
        *(mixed_qkv, raw_g, raw_beta, initial_state, state_indices),
        kda=True,
        gate=RawGate(A_log, dt_bias, lower_bound),
        scale=scale,
        normalize=True,
        out=None if out is None else out.transpose(0, 1),
        null_block_id=NULL_BLOCK,
    )
    return output.transpose(0, 1) if out is None else out, pool


def fused_recurrent_kda(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """vLLM has this name twice. A call with `A_log`, by name or sixth, is Kimi's, and any other is GLM's."""
    is_kimi = "A_log" in kwargs or (len(args) > 5 and isinstance(args[5], Tensor))
    return (kimi_recurrent_kda if is_kimi else glm_recurrent_kda)(*args, **kwargs)


def glm_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    out: Tensor | None = None,
    sigmoid_beta: bool = False,
    a_log: Tensor | None = None,
    g_bias: Tensor | None = None,
    compute_gate: bool = False,
    lower_bound: float | None = -5.0,
    *,
    safe_gate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Bailing calls this one too. Its `safe_gate` only describes a g that it has already computed."""
    return _step(
        *(q, k, v, g, beta, initial_state, cu_seqlens, ssm_state_indices, num_accepted_tokens),
        scale=scale,
        in_place=inplace_final_state,
        normalize=use_qk_l2norm_in_kernel,
        gate=RawGate(a_log, g_bias, lower_bound) if compute_gate else None,
        raw_beta=sigmoid_beta,
        out=out,
    )


def kimi_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    out: Tensor | None = None,
    fuse_gate: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`fuse_gate` only chooses how vLLM launches."""
    return _step(
        *(q, k, v, raw_g, raw_beta, initial_state, cu_seqlens, ssm_state_indices, num_accepted_tokens),
        normalize=True,
        gate=RawGate(A_log, dt_bias, lower_bound),
        raw_beta=True,
        out=out,
    )


def _step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    pool: Tensor | None,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    accepted: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    requests = count_requests(q, cu_seqlens)
    return pooled_step(
        *(q, k, v, g, ones_by_head(v) if beta is None else beta, pool, first_rows(slots, requests)),
        cu_seqlens=cu_seqlens,
        num_accepted_tokens=first_rows(accepted, requests),
        null_block_id=NULL_BLOCK,
        **options,
    )
