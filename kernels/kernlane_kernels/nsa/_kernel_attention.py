"""Second launch: an online softmax for a tile of rows, over the blocks that any of them chose.

A row is a token and one head of its group. Loading a block costs more than multiplying it by rows that
did not ask for it, so neighbouring tokens share their loads.
"""

import triton
import triton.language as tl

from .._common._device import LOG2_E, dot, narrow


@triton.jit(do_not_specialize=["tokens", "tiles", "capacity"])
def attention_kernel(
    q,
    k,
    v,
    out_ptr,
    lse_ptr,
    lists_ptr,
    scale,
    tokens,
    tiles,
    capacity,
    key_heads,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NEGATE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    # Late tiles have the longest lists, so they go first.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    batch, key_head, tile = program // tiles // key_heads, program // tiles % key_heads, program % tiles
    rows = tile * ROWS + tl.arange(0, ROWS)
    token, head = rows // GROUP, key_head * GROUP + rows % GROUP
    channels = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    inside = (token < tokens)[:, None] & (channels < D)

    q_rows = q.ptr + batch * q.batch_stride + head * q.head_stride + token * q.token_stride
    query = tl.load(q_rows[:, None] + channels * q.channel_stride, mask=inside, other=0.0)
    if NEGATE:  # `scale` is the magnitude, so that the largest score stays the largest
        query = narrow(-query.to(tl.float32), query.dtype)
    k_ptr = k.ptr + batch * k.batch_stride + key_head * k.head_stride + channels * k.channel_stride
    v_ptr = v.ptr + batch * v.batch_stride + key_head * v.head_stride + channels * v.channel_stride
    list_ptr = lists_ptr + program * (1 + capacity) * 2
    past_count, count = tl.load(list_ptr).to(tl.int32), tl.load(list_ptr + 1).to(tl.int32)

    softmax = (
        tl.full((ROWS,), float("-inf"), tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        tl.full((ROWS, BLOCK_D), 0.0, tl.float32),
    )
    keys = (k_ptr, k.token_stride, v_ptr, v.token_stride, channels < D, tokens)
    queries = (query, token, token - tile * ROWS // GROUP, scale * LOG2_E)
    softmax = _attend(softmax, queries, keys, list_ptr, 0, past_count, False, BLOCK_SIZE, KEYS)
    softmax = _attend(softmax, queries, keys, list_ptr, past_count, count, True, BLOCK_SIZE, KEYS)

    peak, total, weighted = softmax
    out_rows = (batch * key_heads * GROUP + head) * tokens + token
    total = tl.where(total == 0, 1.0, total)  # a row with no key gives zeros, and an lse of -inf
    output = narrow(weighted * (1.0 / total)[:, None], out_ptr.dtype.element_ty)
    tl.store(out_ptr + out_rows[:, None] * D + channels, output, mask=inside)
    if lse_ptr is not None:
        tl.store(lse_ptr + out_rows, (peak + tl.log2(total)) / LOG2_E, mask=token < tokens)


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
    query, token, bit, scale = queries
    k_ptr, k_stride, v_ptr, v_stride, in_channels, tokens = keys
    STEPS: tl.constexpr = BLOCK_SIZE // KEYS
    offsets = tl.arange(0, KEYS).to(tl.int64)

    # Causal blocks are one or two, too few for loading ahead to pay.
    for step in tl.range(first * STEPS, last * STEPS, num_stages=1 if CAUSAL else None):
        entry_ptr = list_ptr + 2 + step // STEPS * 2
        first_key = tl.load(entry_ptr) * BLOCK_SIZE + step % STEPS * KEYS
        chose = (tl.load(entry_ptr + 1) >> bit) & 1 != 0
        exists = in_channels
        if CAUSAL:
            exists = in_channels & (first_key + offsets < tokens)[:, None]
        key = tl.load(k_ptr + first_key * k_stride + offsets[:, None] * k_stride, mask=exists, other=0.0)
        value = tl.load(v_ptr + first_key * v_stride + offsets[:, None] * v_stride, mask=exists, other=0.0)

        scores = dot(query, tl.trans(key))
        if CAUSAL:
            visible = chose[:, None] & (first_key + offsets[None, :] <= token[:, None])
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
