"""SGLang's token-by-token delta rules, for decoding and for verifying drafts."""

from typing import Any

import torch
from torch import Tensor

from ...delta_rule import recurrent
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
from .._unpooled import kda_step


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
) -> Tensor:
    """a and b are the raw gate and beta. The `replayssm` tensors count only with `cache_ring`."""
    require_defaults(
        softplus_beta=(softplus_beta, 1.0),
        softplus_threshold=(softplus_threshold, SOFTPLUS_THRESHOLD),
        cache_ring=(cache_ring, False),
        match_cutedsl_decode=(match_cutedsl_decode, False),
        u_states_buffer=(u_states_buffer, None),
        k_states_buffer=(k_states_buffer, None),
        g_states_buffer=(g_states_buffer, None),
    )
    g, beta = gates_by_token(a, b, k, v, is_kda)
    return _step(
        *(q, k, v, g, beta.sigmoid() if round_beta_to_input_dtype else beta),
        *(initial_state_source, initial_state_indices, cu_seqlens, disable_state_update),
        *(intermediate_states_buffer, intermediate_state_indices, retrieve_parent_token),
        scale=scale,
        normalize=use_qk_l2norm_in_kernel,
        gate=RawGate(A_log, dt_bias, lower_bound),
        raw_beta=not round_beta_to_input_dtype,
    )


def fused_recurrent_gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state_source: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    disable_state_update: bool = False,
    disable_output_calculation: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
) -> Tensor:
    require_defaults(disable_output_calculation=(disable_output_calculation, False))
    return _step(
        *(q, k, v, g, ones_by_head(v) if beta is None else beta),
        *(initial_state_source, initial_state_indices, cu_seqlens, disable_state_update),
        *(intermediate_states_buffer, intermediate_state_indices, retrieve_parent_token),
        scale=scale,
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
    )


def fused_recurrent_kda_packed_decode(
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
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`out` is [N, 1, HV, V]."""
    return packed_step(
        *(mixed_qkv, a, b, initial_state, ssm_state_indices),
        kda=True,
        gate=RawGate(A_log, dt_bias, lower_bound),
        scale=scale,
        normalize=use_qk_l2norm_in_kernel,
        out=out,
    )


def fused_recurrent_kda(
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
) -> tuple[Tensor, Tensor]:
    """One state for each request. Without `inplace_final_state`, the final ones are new."""
    tokens = q, k, v, g, ones_by_head(v) if beta is None else beta
    if inplace_final_state:
        return recurrent.fused_recurrent_kda(
            *tokens, scale, initial_state, True, use_qk_l2norm_in_kernel, cu_seqlens
        )
    return kda_step(
        *(*tokens, initial_state, cu_seqlens),
        v_first=True,
        dtype=torch.float32 if initial_state is None else initial_state.dtype,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """One state for each request, which is left unchanged."""
    return recurrent.fused_recurrent_gated_delta_rule(
        *(q, k, v, g, ones_by_head(v) if beta is None else beta),
        *(scale, initial_state, output_final_state, use_qk_l2norm_in_kernel),
        cu_seqlens=cu_seqlens,
        state_v_first=True,
    )


def _step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor | None,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    read_only: bool,
    draft_states: Tensor | None,
    draft_rows: Tensor | None,
    parents: Tensor | None,
    **options: Any,
) -> Tensor:
    requests = count_requests(q, cu_seqlens)
    slots = None if pool is None else first_rows(slots, requests)
    if draft_states is not None:
        if not read_only:
            raise ValueError("intermediate_states_buffer is given; expected disable_state_update with it")
        options.update(draft_states=draft_states, draft_rows=first_rows(draft_rows, requests))
        options.update(draft_parents=first_rows(parents, requests))
    elif parents is not None:
        raise ValueError("retrieve_parent_token is given; expected intermediate_states_buffer with it")
    elif read_only and pool is not None:  # a verify step whose buffer has no row to store in
        options.update(draft_states=pool.new_empty(0, q.shape[1], *pool.shape[1:]), draft_rows=slots)
    return pooled_step(q, k, v, g, beta, pool, slots, cu_seqlens=cu_seqlens, **options)[0]
