"""The order in which a scan's programs take the requests."""

import triton
import triton.language as tl

SORTED_TOGETHER = tl.constexpr(32)  # neighbouring requests, of which the longest starts first


@triton.jit
def longest_first(offsets, turn, requests, square):
    """The request whose turn it is. A long one that started last would run on with the card nearly empty.

    `square` is the rows and the columns of a tile with SORTED_TOGETHER of each.
    """
    request = turn
    if requests > 1:
        rows, columns = square
        place = turn % SORTED_TOGETHER
        first = turn - place
        is_ahead = _urgency(offsets, first, rows, requests) > _urgency(offsets, first, columns, requests)
        ahead = tl.sum(is_ahead.to(tl.int32), 0)[None, :]
        request = first + tl.sum(tl.sum(tl.where(ahead == place, columns, 0), 1), 0)
    return request


@triton.jit
def _urgency(offsets, first, lanes, requests):
    """No two are equal, and missing requests come last, so even bad offsets give each request one turn."""
    start_ptr, exists = offsets.ptr + (first + lanes) * offsets.stride, first + lanes < requests
    lengths = tl.load(start_ptr + offsets.stride, exists, 0) - tl.load(start_ptr, exists, 0)
    lengths = tl.minimum(tl.maximum(lengths, 0), 1 << 25).to(tl.int32)  # so that the next fits 32 bits
    return lengths * SORTED_TOGETHER - lanes
