"""Prefill: a program filters one chunk of one sequence. The first chunk's also moves the state on."""

import triton
import triton.language as tl

from .._common._device import find_chunk, find_slot, narrow, owned_rows, packed_rows
from .._common.conv._device import apply_filter, load_filter

STATE_ROWS = tl.constexpr(8)  # a power of two that holds the widest filter's history


@triton.jit(do_not_specialize=["requests", "tokens"])
def conv_prefill_kernel(
    x,
    y,
    pool,
    weight,
    bias,
    table,
    has_state,
    offsets,
    requests,
    tokens,
    dim,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    RUN: tl.constexpr,
):
    CHUNK: tl.constexpr = BLOCK_T * RUN
    tl.static_assert(CHUNK >= KEPT, "only a sequence's first chunk may need its state")
    program = tl.program_id(0)
    channel_blocks = (dim + BLOCK_C - 1) // BLOCK_C
    channels = (program % channel_blocks).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    in_dim = channels < dim
    taps, shift = load_filter(weight, bias, channels, in_dim, WIDTH)

    request, chunk = find_chunk(offsets, program // channel_blocks, requests, CHUNK)
    start, end = packed_rows(offsets, request, tokens)
    first, last = owned_rows(start, end, request, requests, tokens)
    slot, real = find_slot(table, request, 0)
    length = tl.where(real, end - start, 0)
    x_ptr = x.ptr + channels * x.row_stride + start * x.column_stride
    y_ptr = y.ptr + channels * y.row_stride + start * y.column_stride
    y_dtype: tl.constexpr = y.ptr.dtype.element_ty

    if (chunk > 0) & ((chunk + 1) * CHUNK <= length):
        # Nearly all chunks lie wholly inside a sequence, and need neither its state nor row masks.
        # Each tile row slides over RUN tokens, all loaded up front so that their latencies overlap.
        run_start = chunk * CHUNK + tl.arange(0, BLOCK_T)[:, None] * RUN
        inputs = ()
        for step in tl.static_range(1 - WIDTH, RUN):
            inputs += (tl.load(x_ptr + (run_start + step) * x.column_stride, mask=in_dim),)
        for step in tl.static_range(RUN):
            output = apply_filter(inputs[step : step + WIDTH], taps, shift, SILU)
            tl.store(y_ptr + (run_start + step) * y.column_stride, narrow(output, y_dtype), mask=in_dim)
    else:
        resumes = False
        if has_state is not None:
            resumes = real & (tl.load(has_state.ptr + request * has_state.stride) != 0)
        state_ptr = pool.ptr + slot * pool.slot_stride + channels * pool.channel_stride
        reads_state = resumes & (chunk == 0)  # Other programs would race with that one's store.
        sources = (x_ptr, x.column_stride, state_ptr, pool.column_stride, length, reads_state, in_dim)

        chunk_end = tl.minimum((chunk + 1) * CHUNK, last - start)
        chunk_start = tl.where(
            program < channel_blocks, first - start, tl.maximum(chunk * CHUNK, first - start)
        )
        for time in range(chunk_start, chunk_end, BLOCK_T):
            times = time + tl.arange(0, BLOCK_T)[:, None].to(tl.int64)
            window = ()
            for tap in tl.static_range(WIDTH):
                window += (_load_inputs(sources, times + (tap + 1 - WIDTH), KEPT),)
            output = tl.where((times >= 0) & (times < length), apply_filter(window, taps, shift, SILU), 0.0)
            tl.store(y_ptr + times * y.column_stride, narrow(output, y_dtype), in_dim & (times < chunk_end))

        # An empty sequence that resumes leaves its slot alone.
        if (chunk == 0) & real & ((length > 0) | (resumes == 0)):
            columns = tl.arange(0, STATE_ROWS)[:, None].to(tl.int64)
            newest = narrow(_load_inputs(sources, length - KEPT + columns, KEPT), pool.ptr.dtype.element_ty)
            tl.debug_barrier()  # other threads may still be reading the old state
            tl.store(state_ptr + columns * pool.column_stride, newest, mask=in_dim & (columns < KEPT))


@triton.jit
def _load_inputs(sources, times, KEPT: tl.constexpr):
    """A sequence's inputs in fp32. Those before time 0 come from its state, or are zero."""
    x_ptr, token_stride, state_ptr, column_stride, length, resumes, in_dim = sources
    new = tl.load(x_ptr + times * token_stride, mask=in_dim & (times >= 0) & (times < length), other=0.0)
    columns = times + KEPT
    remembered = in_dim & resumes & (times < 0) & (columns >= 0)
    old = tl.load(state_ptr + columns * column_stride, mask=remembered, other=0.0)
    return tl.where(times < 0, old.to(tl.float32), new.to(tl.float32))
