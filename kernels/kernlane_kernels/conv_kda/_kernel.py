"""A program owns one key head of one request: its q and k channels, and all the value heads that use them.

Nothing can race on the convolution's window, which is overwritten in place:

- Between programs, since no channel, and no row of a state, belongs to two of them. Splitting a head's value
  rows among programs, as the recurrent kernel does, would have one overwrite q and k while another reads.
- Between a program's tiles, since only the last one writes the q and k channels that all of them read.
- Between its threads, since a barrier parts a tile's loads from its stores.
"""

import triton
import triton.language as tl

from .._common._device import INTERPRETING, exp, find_slot, last_accepted, narrow, sigmoid
from .._common.conv._device import apply_filter, load_filter
from .._common.delta_rule._device import (
    head_ptr,
    inverse_norm,
    load_gate,
    log_decay,
    sequence_rows,
    zero_unused_rows,
)
from ._device import row_sums, stack, stacked_ptr, stacked_runs, unstack


@triton.jit(do_not_specialize=["requests", "tokens"])
def conv_kda_kernel(
    x,
    g,
    beta,
    out,
    weight,
    bias,
    a_log,
    gate_bias,
    lower_bound,
    conv_pool,
    conv_table,
    pool,
    table,
    accepted,
    offsets,
    scale,
    requests,
    tokens,
    SIZES: tl.constexpr,
    RULE: tl.constexpr,
    CONV: tl.constexpr,
    RUNS: tl.constexpr,
):
    VALUE_BLOCKS: tl.constexpr = (SIZES.V + SIZES.BLOCK_V - 1) // SIZES.BLOCK_V
    TILES: tl.constexpr = SIZES.GROUP * VALUE_BLOCKS
    request = (tl.program_id(0) // SIZES.KEY_HEADS).to(tl.int64)
    key_head = (tl.program_id(0) % SIZES.KEY_HEADS).to(tl.int64)
    keys = tl.arange(0, SIZES.BLOCK_K).to(tl.int64)
    in_keys = keys < SIZES.K

    batch, start, end = sequence_rows(offsets, request, tokens)
    column = 0
    if accepted is not None:
        column = last_accepted(accepted, request, table.columns)
    oldest = last_accepted(accepted, request, conv_pool.columns - CONV.WIDTH + 2)
    slot, real = find_slot(table, request, column)
    conv_slot, conv_real = find_slot(conv_table, request, 0)
    length = tl.where(real | conv_real, end - start, 0).to(tl.int32)
    column_stride = tl.cast(conv_pool.column_stride, tl.int64)
    conv_dtype: tl.constexpr = conv_pool.ptr.dtype.element_ty
    pool_dtype: tl.constexpr = pool.ptr.dtype.element_ty

    # Hoisting addresses out of either loop would cost more registers than there are.
    for tile in tl.range(TILES, disable_licm=True):
        head = key_head * SIZES.GROUP + tile // VALUE_BLOCKS
        first_value = tile % VALUE_BLOCKS * SIZES.BLOCK_V
        values = (first_value + tl.arange(0, SIZES.BLOCK_V)).to(tl.int64)
        # The second term lets the compiler drop the mask.
        in_values = (values < SIZES.V) | (SIZES.V % SIZES.BLOCK_V == 0)
        runs, in_tile = stacked_runs(first_value, SIZES, RUNS)
        channels, in_dim, is_value = _find_channels(key_head, head, first_value, SIZES, CONV.LANES)
        place = (batch, head, channels, in_dim, keys, in_keys)

        # All loads are issued before any is used. The state goes last, as it takes longest to arrive, and the
        # convolution can run meanwhile.
        taps, shift = load_filter(weight, bias, channels, in_dim, CONV.WIDTH)
        if a_log is not None:
            rate, gate_shift = load_gate(a_log, gate_bias, head, keys, in_keys)
        upcoming = _load_token(x, g, beta, place, start, start < end)
        window_ptr = conv_pool.ptr + conv_slot * conv_pool.slot_stride + channels * conv_pool.channel_stride
        history = ()
        for tap in tl.static_range(CONV.WIDTH - 1):
            remembered = tl.load(window_ptr + (oldest + tap) * column_stride, in_dim & conv_real, 0.0)
            history += (remembered.to(tl.float32),)
        state = tl.load(stacked_ptr(pool, slot, head, runs), in_tile & real, 0.0)
        state = unstack(state, RUNS).to(tl.float32)
        tl.debug_barrier()

        writes = in_dim & conv_real & (length > 0) & (is_value | (tile == TILES - 1))
        if accepted is not None:
            for tap in tl.static_range(CONV.WIDTH - 2):
                tl.store(window_ptr + tap * column_stride, narrow(history[tap + 1], conv_dtype), mask=writes)
        out_ptr = head_ptr(out, batch, head) + values * out.channel_stride

        for step in tl.range(length, disable_licm=True):
            row = start + step
            newest, decay = upcoming[0].to(tl.float32), upcoming[1].to(tl.float32)
            strength = upcoming[2].to(tl.float32)
            upcoming = _load_token(x, g, beta, place, row + 1, row + 1 < end)
            if RULE.SPECULATIVE:
                token_slot, kept = find_slot(table, request, tl.cast(step, tl.int64))
            else:
                # With `slot` itself, the load's addresses would stay in registers until the store.
                kept = step == length - 1
                token_slot = tl.where(kept, slot, 0)

            window = history + (newest,)
            history = window[1:]
            mixed = tl.where(in_dim & conv_real, apply_filter(window, taps, shift, CONV.SILU), 0.0)
            mixed = narrow(mixed, x.ptr.dtype.element_ty).to(tl.float32)  # as if it had been stored
            if accepted is not None:
                draft_column = CONV.WIDTH - 2 + step
                fits = writes & (draft_column < conv_pool.columns)
                tl.store(window_ptr + draft_column * column_stride, narrow(newest, conv_dtype), mask=fits)
            if RULE.NORMALIZE:
                mixed = tl.where(is_value, mixed, _normalize_parts(mixed, SIZES.BLOCK_K))
            query = tl.gather(mixed, tl.arange(0, SIZES.BLOCK_K), 0)
            key = tl.gather(mixed, SIZES.BLOCK_K + tl.arange(0, SIZES.BLOCK_K), 0)
            value = tl.gather(mixed, 2 * SIZES.BLOCK_K + tl.arange(0, SIZES.BLOCK_V), 0)

            # The recurrent kernel's arithmetic, in its order, so that the two round alike.
            if a_log is not None:
                decay = log_decay(decay + gate_shift, rate, lower_bound)
            if RULE.RAW_BETA:
                strength = sigmoid(strength)
            decay = exp(decay)
            if RUNS > 1:
                # This reorders nothing. But it goes through shared memory, so each gate is worked out once.
                decay = tl.gather(decay, tl.arange(0, SIZES.BLOCK_K), 0)
            state *= decay
            correction = strength * (value - row_sums(state * key[None, :], RUNS))
            state = tl.fma(correction[:, None], key[None, :], state)

            # The state's store is issued first, and drains while the output is summed.
            stored = narrow(state, pool_dtype)
            tl.store(stacked_ptr(pool, token_slot, head, runs), stack(stored, RUNS), in_tile & real & kept)
            output = narrow(scale * row_sums(state * query[None, :], RUNS), out.ptr.dtype.element_ty)
            tl.store(out_ptr + row * out.row_stride, output, mask=in_values & real)
            if RULE.SPECULATIVE:
                state = stored.to(tl.float32)  # what one-token decoding would read back

        if accepted is None:
            for tap in tl.static_range(CONV.WIDTH - 1):
                tl.store(window_ptr + tap * column_stride, narrow(history[tap], conv_dtype), mask=writes)
        zero_unused_rows(
            out_ptr,
            out.row_stride,
            in_values,
            request,
            requests,
            tokens,
            start,
            end,
            real,
            offsets is not None,
        )


@triton.jit
def _find_channels(key_head, head, first_value, SIZES: tl.constexpr, LANES: tl.constexpr):
    """A tile's q, k and v channels in one row, so that each is filtered by one thread rather than by many."""
    lanes = tl.arange(0, LANES)
    is_value = lanes >= 2 * SIZES.BLOCK_K
    key, value = lanes % SIZES.BLOCK_K, lanes - 2 * SIZES.BLOCK_K
    key_channels = (lanes // SIZES.BLOCK_K * SIZES.KEY_HEADS + key_head) * SIZES.K + key
    value_channels = 2 * SIZES.KEY_HEADS * SIZES.K + head * SIZES.V + first_value + value
    in_dim = tl.where(is_value, value < tl.minimum(SIZES.V - first_value, SIZES.BLOCK_V), key < SIZES.K)
    return tl.where(is_value, value_channels, key_channels), in_dim, is_value


@triton.jit
def _load_token(x, g, beta, place, row, exists):
    batch, head, channels, in_dim, keys, in_keys = place
    x_ptr = head_ptr(x, batch, 0) + row * x.row_stride + channels * x.channel_stride
    g_ptr = head_ptr(g, batch, head) + row * g.row_stride + keys * g.channel_stride
    beta_ptr = head_ptr(beta, batch, head) + row * beta.row_stride
    newest, decay = tl.load(x_ptr, in_dim & exists, 0.0), tl.load(g_ptr, in_keys & exists, 0.0)
    return newest, decay, tl.load(beta_ptr, exists, 0.0)


@triton.jit
def _normalize_parts(row, LENGTH: tl.constexpr):
    """Give each part of the row unit norm. Neighbours are summed pairwise, as in the recurrent kernel."""
    PARTS: tl.constexpr = row.shape[0] // LENGTH
    parts = tl.reshape(row, (PARTS, LENGTH))
    terms = parts * parts
    if not INTERPRETING:
        for _ in tl.static_range(LENGTH.bit_length() - 2):
            terms = tl.sum(tl.reshape(terms, (PARTS, terms.shape[1] // 2, 2)), 2)
    return tl.reshape(parts * inverse_norm(tl.sum(terms, 1))[:, None], row.shape)
