"""The order in which a scan's programs take the requests."""

import triton
import triton.language as tl

SORTED_TOGETHER = tl.constexpr(32)  # neighbouring requests, of which the longest starts first


@triton.jit
def longest_first(offsets, turn, requests):
    """The request whose turn it is. A long one that started last would run on with the card nearly empty."""
    request = turn
    if requests > 1:
        lanes, place = tl.arange(0, SORTED_TOGETHER), turn % SORTED_TOGETHER
        near = turn - place + lanes
        start_ptr, exists = offsets.ptr + near * offsets.stride, near < requests
        lengths = tl.load(start_ptr + offsets.stride, exists, 0) - tl.load(start_ptr, exists, 0)
        lengths = tl.minimum(tl.maximum(lengths, 0), 1 << 25).to(tl.int32)  # so that the next fits 32 bits
        # No two are equal, and missing requests come last, so even bad offsets give each request one turn.
        urgency = lengths * SORTED_TOGETHER - lanes
        ahead = tl.sum((urgency[None, :] > urgency[:, None]).to(tl.int32), 1)
        request += tl.sum(tl.where(ahead == place, lanes, 0)) - place
    return request
