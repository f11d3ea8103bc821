"""Where a tile lies. Its rows count through q as token × group size + head, and stay in one sequence."""

import triton
import triton.language as tl

from .._common._device import owned_rows, packed_rows

SIZES = ["queries", "keys", "sequences", "tiles", "capacity", "heads_together", "parts"]
"""The arguments that follow a call's lengths, which no kernel is compiled for."""


@triton.jit
def find_tile(tile, query_offsets, key_offsets, sizes, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The tile's first row, the token at which its output ends, and its sequence's spans in q and in k."""
    queries, keys, sequences = sizes
    if query_offsets is None:
        found = tile * ROWS, queries, (tile * 0, queries), (tile * 0, keys)
    else:
        # Sequence n's tiles are numbered from its first row // ROWS + n, which leaves room for all of them.
        sequence, beyond = tile * 0, sequences.to(tl.int64)
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = packed_rows(query_offsets, middle, queries)[0] * GROUP // ROWS + middle <= tile
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
        start, end = packed_rows(query_offsets, sequence, queries)
        first, last = owned_rows(start, end, sequence, sequences, queries)
        first_row = first * GROUP + (tile - first * GROUP // ROWS - sequence) * ROWS
        found = first_row, last, (start, end), packed_rows(key_offsets, sequence, keys)
    return found


@triton.jit
def position_of(token, query_span, key_span):
    """A query's place among its sequence's keys: the queries are the last. Padding sees no further."""
    return key_span[1] - key_span[0] + tl.minimum(token - query_span[1], -1)
