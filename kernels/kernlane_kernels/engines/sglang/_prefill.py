"""SGLang's chunked delta rules, which update the pool.

`h` is the state that enters each chunk of 64 tokens, [B, chunks, HV, V, K], in the dtype of k.
"""

import sys

import torch
from torch import Tensor

from ...delta_rule import chunked
from .._delta_rule import count_requests, empty_chunk_states, first_rows
from .._fallback import require_defaults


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
    output_intermediate_states: bool = False,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    beta_is_raw: bool = False,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the output, or with `output_intermediate_states` the output and h."""
    requests = count_requests(q, cu_seqlens)
    h = empty_chunk_states(k, v, cu_seqlens, chunk_indices, True) if output_intermediate_states else None
    output = chunked.chunk_kda(
        *(q, k, v, g, beta, scale, initial_state, first_rows(initial_state_indices, requests)),
        *(use_qk_l2norm_in_kernel, cu_seqlens, A_log, None if A_log is None else dt_bias, lower_bound),
        beta_is_raw=beta_is_raw,
        batch_invariant=_is_deterministic(),
        checkpoint_state=first_rows(track_state, requests),
        checkpoint_chunks=first_rows(track_chunk_idx, requests),
        chunk_states=None if h is None else h.flatten(0, 1),
    )
    return output if h is None else (output, h)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """Returns the output, None and h. Without `inplace_update`, the pool is only read."""
    require_defaults(head_first=(head_first, False), out=(out, None), output_indices=(output_indices, None))
    requests = count_requests(q, cu_seqlens)
    states, slots = initial_state, initial_state_indices
    if states is not None:
        if slots is None:
            raise ValueError("initial_state_indices is None; expected a slot for each sequence")
        if not inplace_update:  # Work on these requests' rows, and drop them.
            rows = torch.arange(len(slots), device=slots.device)
            states, slots = states[slots.clamp(min=0)], rows.where(slots >= 0, -1)
    h = empty_chunk_states(k, v, cu_seqlens, chunk_indices, True)
    output, _ = chunked.chunk_gated_delta_rule(
        *(q, k, v, g, beta, scale, states),
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        state_v_first=True,
        ssm_state_indices=None if states is None else slots,
        batch_invariant=_is_deterministic(),
        checkpoint_state=first_rows(track_state, requests),
        checkpoint_chunks=first_rows(track_chunk_idx, requests),
        chunk_states=h.flatten(0, 1),
    )
    return output, None, h


def _is_deterministic() -> bool:
    """Whether the server runs with `--enable-deterministic-inference`."""
    mode = sys.modules.get("sglang.srt.batch_invariant_ops")
    return mode is not None and bool(mode.is_batch_invariant_mode_enabled())
