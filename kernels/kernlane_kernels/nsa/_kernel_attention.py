"""Second launch: an online softmax for a tile of rows, over the blocks that any of them chose.

A row is a token and one head of its group. Loading a block costs more than multiplying it by rows that
did not ask for it, so neighbouring tokens share their loads.
"""

import triton
import triton.language as tl

from .._common._device import LOG2_E, dot, narrow
from ._device_tiles import SIZES, find_tile, position_of


@triton.jit(do_not_specialize=[*SIZES, "parts"])
def attention_kernel(
    q,
    k,
    v,
    out_ptr,
    lse_ptr,
    lists_ptr,
    scale,
    query_offsets,
    key_offsets,
    queries,
    keys,
    sequences,
    tiles,
    capacity,
    key_heads,
    parts,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NEGATE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """With `parts`, that many programs share each list, and the results are [B, Hq, T, parts, ...]."""
    # Late tiles have the longest lists, so they go first.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    if parts is not None:
        program, part = program // parts, program % parts
    batch, key_head, tile = program // tiles // key_heads, program // tiles % key_heads, program % tiles
    sizes = queries, keys, sequences
    first_row, end, query_span, key_span = find_tile(tile, query_offsets, key_offsets, sizes, GROUP, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    token, head = rows // GROUP, key_head * GROUP + rows % GROUP
    channels = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]

    q_rows = q.ptr + batch * q.batch_stride + head * q.head_stride + token * q.token_stride
    is_query = ((token >= query_span[0]) & (token < query_span[1]))[:, None] & (channels < D)
    query = tl.load(q_rows[:, None] + channels * q.channel_stride, mask=is_query, other=0.0)
    if NEGATE:  # `scale` is the magnitude, so that the largest score stays the largest
        query = narrow(-query.to(tl.float32), query.dtype)
    k_ptr = k.ptr + batch * k.batch_stride + key_head * k.head_stride + key_span[0] * k.token_stride
    v_ptr = v.ptr + batch * v.batch_stride + key_head * v.head_stride + key_span[0] * v.token_stride
    k_ptr, v_ptr = k_ptr + channels * k.channel_stride, v_ptr + channels * v.channel_stride
    list_ptr = lists_ptr + program * (1 + capacity) * 2
    first, first_causal, last = 0, tl.load(list_ptr).to(tl.int32), tl.load(list_ptr + 1).to(tl.int32)
    if parts is not None:
        first, last = (part * last // parts).to(tl.int32), ((part + 1) * last // parts).to(tl.int32)
        first_causal = tl.minimum(tl.maximum(first_causal, first), last)

    softmax = (
        tl.full((ROWS,), float("-inf"), tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        tl.full((ROWS, BLOCK_D), 0.0, tl.float32),
    )
    seen = (k_ptr, k.token_stride, v_ptr, v.token_stride, channels < D, key_span[1] - key_span[0])
    asking = (query, position_of(token, query_span, key_span), token - first_row // GROUP, scale * LOG2_E)
    softmax = _attend(softmax, asking, seen, list_ptr, first, first_causal, False, BLOCK_SIZE, KEYS)
    softmax = _attend(softmax, asking, seen, list_ptr, first_causal, last, True, BLOCK_SIZE, KEYS)

    peak, total, weighted = softmax
    out_rows = (batch * key_heads * GROUP + head) * queries + token
    if parts is not None:
        out_rows = out_rows * parts + part
    total = tl.where(total == 0, 1.0, total)  # a row with no key gives zeros, and an lse of -inf
    output = narrow(weighted * (1.0 / total)[:, None], out_ptr.dtype.element_ty)
    tl.store(out_ptr + out_rows[:, None] * D + channels, output, mask=(token < end)[:, None] & (channels < D))
    if lse_ptr is not None:
        tl.store(lse_ptr + out_rows, (peak + tl.log2(total)) / LOG2_E, mask=token < end)


@triton.jit
def _attend(
    softmax,
    queries,
    keys,
    list_ptr,
    first,
    last,
    CAUSAL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Add a range of the list to the running softmax. Only `CAUSAL` blocks can hold keys after a query."""
    peak, total, weighted = softmax
    query, position, bit, scale = queries
    k_ptr, k_stride, v_ptr, v_stride, in_channels, length = keys
    STEPS: tl.constexpr = BLOCK_SIZE // KEYS
    offsets = tl.arange(0, KEYS).to(tl.int64)

    # Causal blocks are one or two, too few for loading ahead to pay.
    for step in tl.range(first * STEPS, last * STEPS, num_stages=1 if CAUSAL else None):
        entry_ptr = list_ptr + 2 + step // STEPS * 2
        first_key = tl.load(entry_ptr) * BLOCK_SIZE + step % STEPS * KEYS
        chose = (tl.load(entry_ptr + 1) >> bit) & 1 != 0
        exists = in_channels
        if CAUSAL:
            exists = in_channels & (first_key + offsets < length)[:, None]
        key = tl.load(k_ptr + first_key * k_stride + offsets[:, None] * k_stride, mask=exists, other=0.0)
        value = tl.load(v_ptr + first_key * v_stride + offsets[:, None] * v_stride, mask=exists, other=0.0)

        scores = dot(query, tl.trans(key))
        if CAUSAL:
            visible = chose[:, None] & (first_key + offsets[None, :] <= position[:, None])
            scores = tl.where(visible, scores * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights = tl.exp2(scores - base[:, None])
        else:
            # Subtracting infinity switches a row off, at no cost per score.
            new_peak = tl.where(chose, tl.maximum(peak, tl.max(scores, 1) * scale), peak)
            weights = tl.exp2(scores * scale - tl.where(chose, new_peak, float("inf"))[:, None])
        shrink = tl.where(new_peak == peak, 1.0, tl.exp2(peak - new_peak))
        total = total * shrink + tl.sum(weights, 1)
        weighted = dot(narrow(weights, value.dtype), value, weighted * shrink[:, None])
        peak = new_peak
    return peak, total, weighted
