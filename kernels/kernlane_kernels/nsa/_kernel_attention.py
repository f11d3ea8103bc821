"""Second launch: an online softmax for a tile of rows, over the blocks that any of them chose.

A row is a token and one head of its group. Loading a block costs more than multiplying it by rows that
did not ask for it, so neighbouring tokens share their loads.
"""

import triton
import triton.language as tl

from .._common._device import dot, narrow
from ._device_softmax import find_work, head_start, load_queries, result_rows, softmax_end, softmax_step
from ._device_tiles import SIZES, find_tile, position_of


@triton.jit(do_not_specialize=SIZES)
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
    heads_together,
    parts,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NEGATE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    head, tile, part, list_ptr, share = find_work(
        lists_ptr, tiles, capacity, key_heads, heads_together, parts
    )
    sizes = queries, keys, sequences
    first_row, end, query_span, key_span = find_tile(tile, query_offsets, key_offsets, sizes, GROUP, ROWS)
    rows, channels = first_row + tl.arange(0, ROWS), tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    query = load_queries(q, head, rows, channels, query_span, GROUP, D, NEGATE)
    k_ptr = head_start(k, head[0], head[1]) + key_span[0] * k.token_stride + channels * k.channel_stride
    v_ptr = head_start(v, head[0], head[1]) + key_span[0] * v.token_stride + channels * v.channel_stride

    softmax = (
        tl.full((ROWS,), float("-inf"), tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        tl.full((ROWS, BLOCK_D), 0.0, tl.float32),
    )
    seen = (k_ptr, k.token_stride, v_ptr, v.token_stride, channels < D, key_span[1] - key_span[0])
    token = rows // GROUP
    bit = 1 << (token - first_row // GROUP).to(lists_ptr.dtype.element_ty)
    asking = (query, position_of(token, query_span, key_span), bit, scale)
    softmax = _attend(softmax, asking, seen, list_ptr, share[0], share[1], False, BLOCK_SIZE, KEYS)
    peak, total, weighted = _attend(
        softmax, asking, seen, list_ptr, share[1], share[2], True, BLOCK_SIZE, KEYS
    )

    factor, lse = softmax_end(peak, total)
    output = narrow(weighted * factor[:, None], out_ptr.dtype.element_ty)
    places = result_rows(head, rows, key_heads, queries, part, parts, GROUP)
    tl.store(out_ptr + places[:, None] * D + channels, output, mask=(token < end)[:, None] & (channels < D))
    if lse_ptr is not None:
        tl.store(lse_ptr + places, lse, mask=token < end)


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
        entry_ptr = list_ptr + step // STEPS * 2
        first_key = tl.load(entry_ptr).to(tl.int64) * BLOCK_SIZE + step % STEPS * KEYS
        chose = tl.load(entry_ptr + 1) & bit != 0
        exists = in_channels
        if CAUSAL:
            exists = in_channels & (first_key + offsets < length)[:, None]
        key = tl.load(k_ptr + first_key * k_stride + offsets[:, None] * k_stride, mask=exists, other=0.0)
        value = tl.load(v_ptr + first_key * v_stride + offsets[:, None] * v_stride, mask=exists, other=0.0)

        scores = dot(query, tl.trans(key))
        if CAUSAL:
            scores = tl.where(first_key + offsets[None, :] <= position[:, None], scores, float("-inf"))
        weights, peak, total, shrink = softmax_step(scores, peak, total, chose, scale)
        weighted = dot(narrow(weights, value.dtype), value, weighted * shrink[:, None])
    return peak, total, weighted
