"""Where prepare leaves its results for the scan: a record for each chunk and head.

A record is a run of fields, each a matrix with one row for every token that the chunk really has. So short
sequences waste nothing, and what a program writes or reads is one stretch of memory. The order of the
fields matters: the scan takes the first two of each kind below as a pair.
"""

import triton
import triton.language as tl

# The mixers, with a column for each token: T = (I + L)⁻¹ diag(beta) and P·T, where L and P are the decayed
# k·k and q·k. In fp16 the second is P alone, since a small beta would make P·T underflow. In other
# dtypes, the rows of GDN's first mixer are already multiplied by END_FACTOR.
SOLVE, READ_OUT = tl.constexpr(0), tl.constexpr(1)
# KDA's decayed copies, with a column for each key: K∘e^G, Q∘e^G and K∘e^(G_last − G).
KEY, QUERY, KEY_AT_END = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# In their place GDN has four fp32 rows, outside the record: the factor a token that would make each
# copy, and the chunk's decay.
QUERY_FACTOR, KEY_FACTOR, END_FACTOR, DECAY = (tl.constexpr(row) for row in range(4))


@triton.jit
def find_record(records, head, first, length, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    """The mixers and the decayed copies of the chunk of `length` tokens from row `first`."""
    length = tl.cast(length, tl.int32)  # a tuple cannot return a constant
    mixers_ptr = records.ptr + (first * HEADS + head * length) * records.width
    return (mixers_ptr, length), (mixers_ptr + length * (2 * CHUNK), length)


@triton.jit
def store_field(fields, field, columns, tile, SIZE: tl.constexpr):
    """Store some columns of a field that has SIZE of them."""
    tile_ptr, inside = _locate(fields, field, tl.arange(0, tile.shape[0])[:, None], columns, SIZE)
    tl.store(tile_ptr, tile, inside)


@triton.jit
def load_fields(fields, first, COUNT: tl.constexpr, columns, SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """COUNT neighbouring fields, one below the other, each padded with zeros to CHUNK rows."""
    rows = tl.arange(0, COUNT * CHUNK)[:, None]
    tile_ptr, inside = _locate(fields, first + rows // CHUNK, rows % CHUNK, columns, SIZE)
    return tl.load(tile_ptr, inside, 0.0)


@triton.jit
def _locate(fields, field, times, columns, SIZE: tl.constexpr):
    fields_ptr, length = fields
    # The last term lets the compiler drop the mask.
    inside = (times < length) & ((columns < SIZE) | (SIZE & (SIZE - 1) == 0))[None, :]
    return fields_ptr + ((field * length + times) * SIZE + columns[None, :]), inside
