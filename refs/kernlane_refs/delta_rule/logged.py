"""Decoding with a log. The pool is [slots,HV,V,K] for both KDA and Gated DeltaNet.

The reference rebuilds the state from its log at each step, token by token. Its log is its own, at the
precision of the pool or of fp32, but it writes the pool at the same steps as the kernels do.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kernlane_refs._batch import slot_table, working_dtype
from kernlane_refs.delta_rule._inputs import Gate, like_values, prepare, sequence_spans

_ENTRIES, _MOST_DRAFTS = 16, 8


class DecodeLog(NamedTuple):
    keys: Tensor  # [slots,entries,HV,1,K]
    updates: Tensor  # [slots,entries,HV,V,1]
    gates: Tensor  # [slots,entries,HV,1,K or 1]
    cursors: Tensor  # [slots,2]: how many entries are settled, and how many drafts follow them


def decode_log(pool: Tensor, channel_gate: bool = True) -> DecodeLog:
    slots, heads, values, keys = pool.shape
    shapes = (1, keys), (values, 1), (1, keys if channel_gate else 1)
    entries = [pool.new_zeros(slots, _ENTRIES, heads, *shape, dtype=working_dtype(pool)) for shape in shapes]
    return DecodeLog._make([*entries, pool.new_zeros(slots, 2, dtype=torch.int32)])


def flush_decode_log(
    pool: Tensor,
    log: DecodeLog,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    *,
    null_block_id: int | None = None,
) -> None:
    for _, slot, _, state in _true_states(pool, log, ssm_state_indices, num_accepted_tokens, null_block_id):
        pool[slot], log.cursors[slot] = state, 0


def logged_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor,
    log: DecodeLog,
    ssm_state_indices: Tensor,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    sigmoid_beta: bool = False,
    a_log: Tensor | None = None,
    g_bias: Tensor | None = None,
    compute_gate: bool = False,
    lower_bound: float | None = -5.0,
    null_block_id: int | None = None,
    out: Tensor | None = None,
    validate_data: bool = False,
) -> Tensor:
    gate = Gate(a_log, g_bias, lower_bound) if compute_gate else None
    tokens = prepare(
        q, k, v, g, beta, scale=scale, normalize=use_qk_l2norm_in_kernel, gate=gate, raw_beta=sigmoid_beta
    )
    spans, o = sequence_spans(v, cu_seqlens), torch.zeros_like(tokens.v)
    for n, slot, kept, state in _true_states(
        pool, log, ssm_state_indices, num_accepted_tokens, null_block_id
    ):
        rows = range(spans[n].start, spans[n].stop)
        if not 0 < len(rows) <= _MOST_DRAFTS:
            continue
        if kept + len(rows) > _ENTRIES:
            pool[slot], kept = state, 0
        log.cursors[slot, 0], log.cursors[slot, 1] = kept, len(rows)
        state = state.to(o.dtype)
        for entry, row in enumerate(rows, start=kept):
            token = tokens[row : row + 1]
            state = state * token.g.exp()
            update = token.beta * (token.v.mT - state @ token.k.mT)
            state = state + update * token.k
            o[:, row : row + 1] = token.q @ state.mT
            log.keys[slot, entry], log.updates[slot, entry], log.gates[slot, entry] = token.k, update, token.g
    return like_values(o, v) if out is None else out.copy_(like_values(o, v))


def logged_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor,
    log: DecodeLog,
    ssm_state_indices: Tensor,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    sigmoid_beta: bool = False,
    a_log: Tensor | None = None,
    g_bias: Tensor | None = None,
    compute_gate: bool = False,
    lower_bound: float | None = None,
    null_block_id: int | None = None,
    out: Tensor | None = None,
    validate_data: bool = False,
) -> Tensor:
    """KDA with a gate of one channel, which broadcasts."""
    return logged_recurrent_kda(
        *(q, k, v, g, beta, pool, log, ssm_state_indices, cu_seqlens, num_accepted_tokens),
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        sigmoid_beta=sigmoid_beta,
        a_log=a_log,
        g_bias=g_bias,
        compute_gate=compute_gate,
        lower_bound=lower_bound,
        null_block_id=null_block_id,
        out=out,
    )


def _true_states(
    pool: Tensor, log: DecodeLog, indices: Tensor, accepted: Tensor | None, null_block_id: int | None
) -> Iterator[tuple[int, int, int, Tensor]]:
    """For each real request: its number, its slot, how many entries it keeps, and the state after them."""
    for n, (slot,) in enumerate(slot_table(indices, len(indices), pool, null_block_id)):
        if slot is None:
            continue
        settled, drafts = log.cursors[slot].tolist()
        kept = settled + (drafts if accepted is None else min(max(int(accepted[n]), 1), drafts))
        state = pool[slot].to(log.keys.dtype)
        for entry in range(kept):
            state = state * log.gates[slot, entry].exp() + log.updates[slot, entry] * log.keys[slot, entry]
        yield n, slot, kept, state
