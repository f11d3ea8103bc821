"""Device code that the prefill kernels share: products, addressing, and the triangular inverse."""

import triton
import triton.language as tl

from .._device import dot, find_chunk, narrow
from ._device import head_ptr, sequence_rows
from ._device_records import READ_OUT, SOLVE, store_field

# A token's gate is raised to this. Its decay is zero in fp32 either way, and sums of gates stay small.
LOWEST_GATE = tl.constexpr(-110.0)


@triton.jit
def row_products(a, b):
    """Each row of a times the same row of b.

    The tensor cores need fewer instructions than `tl.sum`, and add in an order that no stride changes.
    """
    return diagonal(dot(a, tl.trans(b)))


@triton.jit
def diagonal(square):
    rows = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(rows[:, None] == rows[None, :], square, 0.0), 1)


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


@triton.jit
def store_mixers(mixers, key_overlap, query_overlap, beta, row_factor, CHUNK: tl.constexpr):
    """Turn a chunk's decayed products k·k and q·k into its mixers, and store them, T times `row_factor`."""
    dtype: tl.constexpr = mixers[0].dtype.element_ty
    times = tl.arange(0, CHUNK)
    i, j = times[:, None], times[None, :]
    lower = tl.where(j < i, beta[:, None] * key_overlap, 0.0)
    # The entries are of order 1, so fp16's three extra bits come for free.
    inverse = _invert_unit_lower(lower, tl.float32 if dtype == tl.float32 else tl.float16, CHUNK)
    solve = inverse * beta[None, :]
    store_field(mixers, SOLVE, times, narrow(solve * row_factor, dtype), CHUNK)
    read_out = narrow(tl.where(j <= i, query_overlap, 0.0), dtype)
    if dtype != tl.float16:
        read_out = narrow(dot(read_out, narrow(solve, dtype)), dtype)
    store_field(mixers, READ_OUT, times, read_out, CHUNK)


@triton.jit
def _invert_unit_lower(lower, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """(I + lower)⁻¹, by doubling the size of the inverted diagonal blocks.

    Where X inverts two neighbouring blocks, the block below and between them is that of −X·lower·X.
    A power series would take fewer products, but cancels catastrophically when a key repeats.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    lower = lower.to(dtype)
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        blocks = inverse.to(dtype)
        between = dot(dot(blocks, lower).to(dtype), blocks)
        inverse = tl.where((i ^ j) >> level == 1, -between, inverse)
    return inverse
