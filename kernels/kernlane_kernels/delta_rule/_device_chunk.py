"""Device code that the prefill kernels share: finding a chunk, loading its rows, and multiplying them."""

import triton
import triton.language as tl

from .._common._device import dot, find_chunk
from .._common.delta_rule._device import diagonal, head_ptr, sequence_rows


@triton.jit
def row_products(a, b):
    """Each row of a times the same row of b.

    The tensor cores need fewer instructions than `tl.sum`, and add in an order that no stride changes.
    """
    return diagonal(dot(a, tl.trans(b)))


@triton.jit
def chunk_number(request, start, chunk, CHUNK: tl.constexpr):
    """The numbering of `find_chunk`, which gives each chunk of each request a place of its own."""
    return start // CHUNK + request + chunk


@triton.jit
def locate_chunk(offsets, requests, tokens, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    """A prepare program's batch index, head, first row, row count (0 or less: no work) and chunk number."""
    # Backwards, so that the records which the scan needs first are still in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    index, head = program // HEADS, (program % HEADS).to(tl.int64)
    if offsets is None:
        chunks = (tokens + CHUNK - 1) // CHUNK
        request, chunk = (index // chunks).to(tl.int64), index % chunks
    else:
        request, chunk = find_chunk(offsets, index, requests, CHUNK)
    batch, start, end = sequence_rows(offsets, request, tokens)
    first = start + chunk * CHUNK
    length = tl.where(chunk < 0, 0, tl.minimum(end - first, CHUNK)).to(tl.int32)
    return batch, head, first, length, chunk_number(request, start, chunk, CHUNK)


@triton.jit
def tile_ptr(tensor, batch, head, first, channels, CHUNK: tl.constexpr):
    """CHUNK rows of one head of a `Tokens` view, from row `first`."""
    rows = tl.arange(0, CHUNK).to(tl.int64)
    tile = rows[:, None] * tensor.row_stride + channels[None, :].to(tl.int64) * tensor.channel_stride
    return head_ptr(tensor, batch, head) + first * tensor.row_stride + tile


@triton.jit
def load_tile(tensor, batch, head, first, channels, mask):
    return tl.load(tile_ptr(tensor, batch, head, first, channels, mask.shape[0]), mask=mask, other=0.0)


@triton.jit
def load_column(tensor, batch, head, first, length, CHUNK: tl.constexpr):
    """One fp32 number for each token of a chunk, and zero past its end."""
    times = tl.arange(0, CHUNK)
    column_ptr = head_ptr(tensor, batch, head) + (first + times) * tensor.row_stride
    return tl.load(column_ptr, mask=times < length, other=0.0).to(tl.float32)
