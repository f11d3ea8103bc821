"""Kimi Delta Attention. q and k are [B,T,H,K], v is [B,T,HV,V], g is [B,T,HV,K] and beta is [B,T,HV].

`backend` and `batch_invariant` only choose between kernels: the references have one form, which takes
any gate.
"""

from collections.abc import Sequence

from torch import Tensor

from kernlane_refs.delta_rule._inputs import Gate, like_values, prepare, sequence_spans
from kernlane_refs.delta_rule._pooled import Checkpoints, decode, open_pool, prefill, verify

_SAFE_LOWER_BOUND = -5.0


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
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
    null_block_id: int | None = None,
    validate_data: bool = False,
    beta_scale: float = 1.0,
    final_state: Tensor | None = None,
    draft_states: Tensor | None = None,
    draft_rows: Tensor | None = None,
    draft_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The recurrence, from a pool [slots,HV,V,K].

    Returns the output and the updated pool, or without `inplace_final_state` the output and the state after
    every token, [B·T,HV,V,K]. Given `final_state` or `draft_states`, it fills and returns that instead.
    """
    gate = Gate(a_log, g_bias, lower_bound) if compute_gate else None
    tokens = prepare(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        normalize=use_qk_l2norm_in_kernel,
        gate=gate,
        raw_beta=sigmoid_beta,
        beta_scale=beta_scale,
    )
    spans = sequence_spans(v, cu_seqlens)
    functional = final_state is not None
    states, pool = open_pool(
        tokens, len(spans), initial_state, ssm_state_indices, v_first=True, copy=functional
    )
    every_state = None
    if not inplace_final_state:
        states = states.new_zeros(v.shape[0] * v.shape[1], *states.shape[1:])
        every_state = states.mT
    if draft_states is None:
        o = decode(tokens, spans, pool, ssm_state_indices, num_accepted_tokens, null_block_id, every_state)
    else:
        states = draft_states
        o = verify(
            tokens, spans, pool, ssm_state_indices, null_block_id, states.mT, draft_rows, draft_parents
        )
    if final_state is not None:
        states = final_state.copy_(states)
    return like_values(o, v) if out is None else out.copy_(like_values(o, v)), states


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    *,
    beta_is_raw: bool = False,
    has_initial_state: Tensor | None = None,
    backend: str = "auto",
    null_block_id: int | None = None,
    validate_data: bool = False,
    batch_invariant: bool = False,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_chunks: Tensor | None = None,
    chunk_states: Tensor | None = None,
) -> Tensor:
    """Prefill that updates a pool [slots,HV,V,K] in place. g is raw exactly when `A_log` is given."""
    gate = None if A_log is None else Gate(A_log, dt_bias, lower_bound)
    tokens = prepare(
        q, k, v, g, beta, scale=scale, normalize=use_qk_l2norm_in_kernel, gate=gate, raw_beta=beta_is_raw
    )
    spans = sequence_spans(v, cu_seqlens)
    _, pool = open_pool(tokens, len(spans), initial_state, initial_state_indices, v_first=True, copy=False)
    checkpoints = Checkpoints(checkpoint_state, checkpoint_offsets, checkpoint_chunks, chunk_states, True)
    o = prefill(tokens, spans, pool, initial_state_indices, has_initial_state, null_block_id, checkpoints)
    return like_values(o, v)


def kda_extend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_is_raw: bool = False,
    extend_seq_lens_cpu: Sequence[int] | Tensor | None = None,
    backend: str = "auto",
    null_block_id: int | None = None,
    validate_data: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """`chunk_kda` on packed sequences, always normalising q and k."""
    gate = None if A_log is None else Gate(A_log, dt_bias, lower_bound)
    tokens = prepare(q, k, v, g, beta, scale=None, normalize=True, gate=gate, raw_beta=beta_is_raw)
    spans = sequence_spans(v, query_start_loc)
    return like_values(prefill(tokens, spans, ssm_states.mT, cache_indices, null_block_id=null_block_id), v)


def chunk_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    state_v_first: bool = False,
    backend: str = "auto",
    validate_data: bool = False,
    batch_invariant: bool = False,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_chunks: Tensor | None = None,
    chunk_states: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill that changes nothing. States are [N,HV,K,V], or [N,HV,V,K] with `state_v_first`."""
    if safe_gate and lower_bound is None:
        lower_bound = _SAFE_LOWER_BOUND
    gate = Gate(A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    normalize, raw_beta = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel
    tokens = prepare(q, k, v, g, beta, scale=scale, normalize=normalize, gate=gate, raw_beta=raw_beta)
    spans = sequence_spans(v, cu_seqlens)
    states, pool = open_pool(tokens, len(spans), initial_state, None, v_first=state_v_first, copy=True)
    checkpoints = Checkpoints(
        checkpoint_state, checkpoint_offsets, checkpoint_chunks, chunk_states, state_v_first
    )
    o = prefill(tokens, spans, pool, checkpoints=checkpoints)
    return like_values(o, v), states if output_final_state else None
