"""Gated DeltaNet. q and k are [B,T,H,K], v is [B,T,HV,V], and the log decay g and beta are [B,T,HV].

States are [N,HV,K,V], or [N,HV,V,K] with `state_v_first`. With `ssm_state_indices`, `initial_state` is a pool
that is updated in place and returned; without, it is left alone.
"""

from torch import Tensor

from kernlane_refs.delta_rule._inputs import Gate, like_values, prepare, sequence_spans
from kernlane_refs.delta_rule._pooled import Checkpoints, decode, open_pool, prefill, verify


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    null_block_id: int | None = None,
    validate_data: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    out: Tensor | None = None,
    beta_scale: float = 1.0,
    draft_states: Tensor | None = None,
    draft_rows: Tensor | None = None,
    draft_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The recurrence. Returns the output and the final state, or `draft_states` if it is given."""
    gate = Gate(A_log, dt_bias, None) if use_gate_in_kernel else None
    normalize, raw_beta = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel
    tokens = prepare(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        normalize=normalize,
        gate=gate,
        raw_beta=raw_beta,
        beta_scale=beta_scale,
    )
    spans, pooled = sequence_spans(v, cu_seqlens), ssm_state_indices is not None
    states, pool = open_pool(
        tokens, len(spans), initial_state, ssm_state_indices, v_first=state_v_first, copy=not pooled
    )
    if draft_states is None:
        o = decode(tokens, spans, pool, ssm_state_indices, num_accepted_tokens, null_block_id)
        result = states if pooled or output_final_state else None
    else:
        result, drafts = draft_states, draft_states.mT if state_v_first else draft_states
        o = verify(tokens, spans, pool, ssm_state_indices, null_block_id, drafts, draft_rows, draft_parents)
    return like_values(o, v) if out is None else out.copy_(like_values(o, v)), result


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    ssm_state_indices: Tensor | None = None,
    null_block_id: int | None = None,
    validate_data: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_chunks: Tensor | None = None,
    chunk_states: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill. Returns the output and the final state."""
    gate = Gate(A_log, dt_bias, None) if use_gate_in_kernel else None
    normalize, raw_beta = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel
    tokens = prepare(q, k, v, g, beta, scale=scale, normalize=normalize, gate=gate, raw_beta=raw_beta)
    spans, pooled = sequence_spans(v, cu_seqlens), ssm_state_indices is not None
    states, pool = open_pool(
        tokens, len(spans), initial_state, ssm_state_indices, v_first=state_v_first, copy=not pooled
    )
    checkpoints = Checkpoints(
        checkpoint_state, checkpoint_offsets, checkpoint_chunks, chunk_states, state_v_first
    )
    o = like_values(prefill(tokens, spans, pool, ssm_state_indices, None, null_block_id, checkpoints), v)
    return o if out is None else out.copy_(o), states if pooled or output_final_state else None
