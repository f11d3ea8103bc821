"""What both attention kernels do alike, so that they give the same bits. Gluon can call it too."""

import triton
import triton.language as tl

from .._common._device import LOG2_E, narrow


@triton.jit
def find_work(lists_ptr, tiles, capacity, key_heads, heads_together, parts):
    """This program's (batch entry, key head), its tile and part, and the range of the list that it takes."""
    # Late tiles have the longest lists, so they go first.
    program, part = tl.num_programs(0) - 1 - tl.program_id(0), 0
    if parts is not None:
        program, part = program // parts, program % parts
    head = program // (tiles * heads_together) * heads_together + program % heads_together
    tile = (program // heads_together % tiles).to(tl.int64)
    list_ptr = lists_ptr + (head * tiles + tile) * (1 + capacity) * 2
    first, first_causal, last = 0, tl.load(list_ptr).to(tl.int32), tl.load(list_ptr + 1).to(tl.int32)
    if parts is not None:
        first, last = part * last // parts, (part + 1) * last // parts
        first_causal = tl.minimum(tl.maximum(first_causal, first), last)
    return (head // key_heads, head % key_heads), tile, part, list_ptr + 2, (first, first_causal, last)


@triton.jit
def head_start(tensor, batch, head):
    return tensor.ptr + batch.to(tl.int64) * tensor.batch_stride + head.to(tl.int64) * tensor.head_stride


@triton.jit
def load_queries(q, head, rows, channels, span, GROUP: tl.constexpr, D: tl.constexpr, NEGATE: tl.constexpr):
    token = rows // GROUP
    row_ptr = head_start(q, head[0], head[1] * GROUP + rows % GROUP) + token * q.token_stride
    exists = ((token >= span[0]) & (token < span[1]))[:, None] & (channels < D)
    query = tl.load(
        row_ptr[:, None] + channels * q.channel_stride, exists, 0.0, eviction_policy="evict_first"
    )
    if NEGATE:  # the kernels get the scale's magnitude, so that the largest score stays the largest
        query = narrow(-query.to(tl.float32), query.dtype)
    return query


@triton.jit
def softmax_step(scores, peak, total, chose, scale):
    """The weights of some more keys, the new peak and total, and the factor by which the old sums shrink."""
    scale *= LOG2_E
    new_peak = tl.where(chose, tl.maximum(peak, tl.max(scores, 1) * scale), peak)
    # Subtracting infinity switches a row off, at no cost per score.
    weights = tl.exp2(scores * scale - tl.where(chose, new_peak, float("inf"))[:, None])
    shrink = tl.where(new_peak == peak, 1.0, tl.exp2(peak - new_peak))
    return weights, new_peak, total * shrink + tl.sum(weights, 1), shrink


@triton.jit
def softmax_end(peak, total):
    """The factor of each row's weighted sum, and its log-sum-exp. A row with no key gives zeros and -inf."""
    total = tl.where(total == 0, 1.0, total)
    return 1.0 / total, (peak + tl.log2(total)) / LOG2_E


@triton.jit
def result_rows(head, rows, key_heads, queries, part, parts, GROUP: tl.constexpr):
    """Places in [B, Hq, T], or in [B, Hq, T, parts] if that many programs share each list."""
    places = ((head[0].to(tl.int64) * key_heads + head[1]) * GROUP + rows % GROUP) * queries + rows // GROUP
    if parts is not None:
        places = places * parts + part
    return places
