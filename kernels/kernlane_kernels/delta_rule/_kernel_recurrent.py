"""Decode: a program keeps some value rows of one head's state in registers, and steps token by token.

Value rows never mix, so programs share nothing, and each may overwrite the tile that it read.
"""

import triton
import triton.language as tl

from .._common._device import INTERPRETING, exp, find_slot, last_accepted, narrow, parent_of, sigmoid
from .._common.delta_rule._device import (
    head_ptr,
    inverse_norm,
    load_gate,
    log_decay,
    sequence_rows,
    state_ptr,
    zero_unused_rows,
)


@triton.jit(do_not_specialize=["requests", "tokens"])
def recurrent_kernel(
    q,
    k,
    v,
    g,
    beta,
    out,
    a_log,
    gate_bias,
    lower_bound,
    initial,
    final,
    table,
    draft_states,
    draft_rows,
    parents,
    accepted,
    offsets,
    scale,
    beta_scale,
    requests,
    tokens,
    SIZES: tl.constexpr,
    RULE: tl.constexpr,
):
    VALUE_BLOCKS: tl.constexpr = (SIZES.V + SIZES.BLOCK_V - 1) // SIZES.BLOCK_V
    program = tl.program_id(0)
    request = (program // (VALUE_BLOCKS * SIZES.HEADS)).to(tl.int64)
    head = (program // VALUE_BLOCKS % SIZES.HEADS).to(tl.int64)
    values = (program % VALUE_BLOCKS * SIZES.BLOCK_V + tl.arange(0, SIZES.BLOCK_V)).to(tl.int64)
    keys = tl.arange(0, SIZES.BLOCK_K).to(tl.int64)
    # The second term lets the compiler drop the mask.
    in_values = (values < SIZES.V) | (SIZES.V % SIZES.BLOCK_V == 0)
    in_keys = keys < SIZES.K
    in_tile = in_values[:, None] & in_keys[None, :]

    batch, start, end = sequence_rows(offsets, request, tokens)
    column = 0
    if accepted is not None:
        column = last_accepted(accepted, request, table.columns)
    slot, real = find_slot(table, request, column)
    length = tl.where(real, end - start, 0).to(tl.int32)
    if initial is None:
        state = tl.full((SIZES.BLOCK_V, SIZES.BLOCK_K), 0.0, tl.float32)
    else:
        state = tl.load(state_ptr(initial, slot, head, values, keys), in_tile & real, 0.0).to(tl.float32)
    place = (batch, head, head // SIZES.GROUP, keys, in_keys, values, in_values)
    upcoming = _load_token(q, k, v, g, beta, place, start, start < end, RULE.CHANNEL_GATE)
    if a_log is not None:
        if RULE.CHANNEL_GATE:
            rate, bias = load_gate(a_log, gate_bias, head, keys, in_keys)
        else:
            rate, bias = load_gate(a_log, gate_bias, head, 0, real)
    if RULE.KEEP == "drafts":
        draft_row, has_row = find_slot(draft_rows, request, 0)
        room = tl.where(has_row, draft_states.drafts, 0)
        drafts_ptr = state_ptr(draft_states, draft_row, head, values, keys)
    out_ptr = head_ptr(out, batch, head) + values * out.channel_stride

    for step in range(length):
        row = start + step
        query, key, value = upcoming[0].to(tl.float32), upcoming[1].to(tl.float32), upcoming[2].to(tl.float32)
        decay, strength = upcoming[3].to(tl.float32), upcoming[4].to(tl.float32)
        # Loaded a step ahead, so that a token costs one memory latency at most, not one for each input.
        upcoming = _load_token(q, k, v, g, beta, place, row + 1, row + 1 < end, RULE.CHANNEL_GATE)
        if RULE.KEEP == "table":
            token_slot, token_slot_is_real = find_slot(table, request, tl.cast(step, tl.int64))
        if parents is not None:
            parent = parent_of(parents, request, tl.cast(step, tl.int64))
            if (parent != step - 1) & (parent < room):
                tl.debug_barrier()  # other threads may have stored it
                state = tl.load(drafts_ptr + parent * draft_states.draft_stride, in_tile, 0.0).to(tl.float32)

        if a_log is not None:
            decay = log_decay(decay + bias, rate, lower_bound)
        if RULE.RAW_BETA:
            strength = sigmoid(strength)
        if beta_scale is not None:
            strength *= beta_scale
        if RULE.NORMALIZE:
            query *= inverse_norm(_sum_pairwise(query * query))
            key *= inverse_norm(_sum_pairwise(key * key))

        state *= exp(decay)
        correction = strength * (value - tl.sum(state * key[None, :], 1))
        state = tl.fma(correction[:, None], key[None, :], state)
        output = scale * tl.sum(state * query[None, :], 1)
        tl.store(out_ptr + row * out.row_stride, narrow(output, out.ptr.dtype.element_ty), mask=in_values)

        if RULE.KEEP == "table":
            stored = narrow(state, final.ptr.dtype.element_ty)
            tl.store(state_ptr(final, token_slot, head, values, keys), stored, in_tile & token_slot_is_real)
        elif RULE.KEEP == "history":
            stored = narrow(state, final.ptr.dtype.element_ty)
            tl.store(state_ptr(final, row, head, values, keys), stored, in_tile)
        elif RULE.KEEP == "drafts":
            stored = narrow(state, draft_states.ptr.dtype.element_ty)
            draft_ptr = drafts_ptr + tl.cast(step, tl.int64) * draft_states.draft_stride
            tl.store(draft_ptr, stored, in_tile & (step < room))
        if RULE.SPECULATIVE:
            state = stored.to(tl.float32)  # what one-token decoding would read back

    if RULE.KEEP == "slot" or RULE.KEEP == "copy":
        # An empty request may carry a stale slot that another request now owns.
        changed = (length > 0) | (RULE.KEEP == "copy")
        stored = narrow(state, final.ptr.dtype.element_ty)
        tl.store(state_ptr(final, slot, head, values, keys), stored, in_tile & changed)
    zero_unused_rows(
        out_ptr, out.row_stride, in_values, request, requests, tokens, start, end, real, offsets is not None
    )


@triton.jit
def _load_token(q, k, v, g, beta, place, row, exists, CHANNEL_GATE: tl.constexpr):
    batch, head, key_head, keys, in_keys, values, in_values = place
    query = _load_row(q, batch, key_head, row, keys, in_keys & exists)
    key = _load_row(k, batch, key_head, row, keys, in_keys & exists)
    value = _load_row(v, batch, head, row, values, in_values & exists)
    if CHANNEL_GATE:
        decay = _load_row(g, batch, head, row, keys, in_keys & exists)
    else:
        decay = _load_row(g, batch, head, row, 0, exists)
    return query, key, value, decay, _load_row(beta, batch, head, row, 0, exists)


@triton.jit
def _load_row(tensor, batch, head, row, channels, mask):
    row_ptr = head_ptr(tensor, batch, head) + row * tensor.row_stride
    return tl.load(row_ptr + channels * tensor.channel_stride, mask=mask, other=0.0)


@triton.jit
def _sum_pairwise(terms):
    """The order of `tl.sum` follows the register layout, and so an input's alignment. This one is fixed."""
    if not INTERPRETING:
        for _ in tl.static_range(terms.shape[0].bit_length() - 2):
            terms = tl.sum(tl.reshape(terms, (terms.shape[0] // 2, 2)), 1)
    return tl.sum(terms)
