"""A logged step, and the flush. One program owns one head of one request, with its log and its cursor."""

import triton
import triton.language as tl

from .._common._device import dot, find_slot, narrow, sigmoid
from .._common.delta_rule._device import diagonal, inverse_norm
from ._device_log import (
    ENTRIES,
    count_kept,
    find_log,
    fold_slice,
    head_decays,
    load_entries,
    locate_slice,
    move_cursor,
    replace_slice,
    start_fold,
    store_entries,
    tile_of,
)
from ._device_step import (
    DRAFTS,
    ROWS,
    activate,
    decay_head,
    find_head,
    find_step,
    load_column,
    load_rows,
    load_stacked,
    solver,
    store_output,
    sweep,
    zero_unused_output,
)


@triton.jit(do_not_specialize=["requests", "tokens"])
def logged_step_kernel(
    q,
    k,
    v,
    g,
    beta,
    out,
    a_log,
    gate_bias,
    lower_bound,
    pool,
    log_keys,
    log_updates,
    log_gates,
    cursors,
    table,
    accepted,
    offsets,
    scale,
    requests,
    tokens,
    SIZES: tl.constexpr,
    RULE: tl.constexpr,
):
    OPERANDS: tl.constexpr = tl.bfloat16 if RULE.IN_BF16 else tl.float32
    PARTS: tl.constexpr = 1 if RULE.IN_BF16 else SIZES.PARTS
    rows, channels, values = tl.arange(0, ROWS), tl.arange(0, SIZES.BLOCK_K), tl.arange(0, SIZES.BLOCK_V)
    key_tile, value_tile = tile_of(ROWS, channels), tile_of(ROWS, values)
    request, head, slot, real, span = find_step(table, offsets, tokens, SIZES)
    batch, start, end = span

    if real & (end > start):
        length = (end - start).to(tl.int32)
        step = (batch, start, length)
        entries, cursor_ptr = find_log(log_keys, log_updates, log_gates, cursors, slot, head, SIZES)
        kept = count_kept(cursor_ptr, accepted, request)
        folds = kept + length > ENTRIES
        place = tl.where(folds, 0, kept)

        # These come first, so that they arrive while the state does.
        strength = load_column(beta, step, head, rows)
        value = load_rows(v, step, head, value_tile, SIZES.V)
        updates = load_entries(entries[1], kept, value_tile, SIZES.V, PARTS).to(OPERANDS)
        stacked = load_stacked(q, k, step, head, key_tile, SIZES).to(OPERANDS)
        gram = dot(stacked, tl.trans(stacked))
        if SIZES.GATES == 1:
            gates, decays = load_column(g, step, head, rows), head_decays(entries, kept, SIZES)
            logged_keys = load_entries(entries[0], kept, key_tile, SIZES.K, PARTS).to(OPERANDS)
            undecayed_cross = dot(logged_keys, tl.trans(stacked))

        owner = (slot, head)
        if folds:
            recalled, cross, overlap = sweep(
                q, k, g, a_log, gate_bias, lower_bound, pool, step, owner, entries, kept, SIZES, RULE, True
            )
        else:
            recalled, cross, overlap = sweep(
                q, k, g, a_log, gate_bias, lower_bound, pool, step, owner, entries, kept, SIZES, RULE, False
            )

        if SIZES.GATES == 1:
            gates = activate(gates, a_log, gate_bias, lower_bound, head, rows * 0, rows < length, RULE)
            recalled, cross, overlap = decay_head((recalled, undecayed_cross, gram), gates, decays, RULE)
            store_entries(
                entries[2], place, length, tile_of(ROWS, tl.arange(0, 1)), gates[:, None], 1, SIZES.PARTS
            )
        else:
            overlap = tl.where(rows[:, None] % DRAFTS == rows[None, :], gram, overlap)  # a query's own key

        # Loaded again, since keeping the keys through the sweep would spill registers.
        keys = load_rows(k, step, head // SIZES.GROUP, tile_of(DRAFTS, channels), SIZES.K)
        norms = inverse_norm(diagonal(gram)) if RULE.NORMALIZE else tl.full((ROWS,), 1.0, tl.float32)
        strength = sigmoid(strength) if RULE.RAW_BETA else strength
        solve = solver(overlap, _both_ways(norms), _both_ways(strength), scale, _both_ways(rows), RULE, dot)
        recalled = dot(tl.trans(updates), narrow(cross, OPERANDS), recalled) * norms[None, :]
        # An update lasts as long as the state does, so it is found at the state's precision.
        LAST: tl.constexpr = pool.ptr.dtype.element_ty if RULE.IN_BF16 else tl.float32
        surprise = narrow(tl.trans(value).to(tl.float32) - recalled, LAST)
        results = tl.trans(dot(surprise, tl.trans(narrow(solve, LAST)), ALLOW_TF32=RULE.IN_BF16))

        move_cursor(cursor_ptr, place, length)
        store_entries(entries[0], place, length, tile_of(DRAFTS, channels), keys, SIZES.K, SIZES.PARTS)
        store_entries(entries[1], place, length, value_tile, results, SIZES.V, SIZES.PARTS)
        store_output(out, step, head, value_tile, results, SIZES.V)

    zero_unused_output(out, request, head, real, span, values, offsets, requests, tokens, SIZES.V)


@triton.jit
def flush_kernel(pool, log_keys, log_updates, log_gates, cursors, table, accepted, SIZES: tl.constexpr):
    request, head = find_head(SIZES)
    slot, real = find_slot(table, request, 0)
    if real:
        entries, cursor_ptr = find_log(log_keys, log_updates, log_gates, cursors, slot, head, SIZES)
        kept = count_kept(cursor_ptr, accepted, request)
        if kept > 0:
            started = start_fold(entries, kept, SIZES)
            for first in tl.range(0, SIZES.K, SIZES.FOLDING_KEYS, num_stages=SIZES.FOLDING_STAGES):
                channels = first + tl.arange(0, SIZES.FOLDING_KEYS)
                slice_ptr, inside = locate_slice(pool, slot, head, channels, SIZES)
                state = tl.load(slice_ptr, inside, 0.0)
                state = fold_slice(state, entries, kept, started, channels, SIZES, SIZES.PARTS)
                replace_slice(slice_ptr, state, inside)
        move_cursor(cursor_ptr, 0, 0)


@triton.jit
def _both_ways(vector):
    return vector[:, None], vector[None, :]
