"""Device code that all families share: finding a request's rows and slot, and a little arithmetic."""

import triton
import triton.language as tl

from . import hardware

INTERPRETING = tl.constexpr(hardware.INTERPRETING)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x):
    """Two instructions, where `tl.exp` spends three more on denormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x):
    # A division would spend four more instructions on huge divisors, whose quotient is as good as 0.
    divisor = 1.0 + tl.exp2(x * -LOG2_E)
    return tl.rsqrt(divisor * divisor)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Round fp32 to the nearest value of `dtype`."""
    if INTERPRETING and dtype == tl.bfloat16:
        # The interpreter's own cast truncates, where a GPU rounds to even.
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(a, b, accumulator=None, ALLOW_TF32: tl.constexpr = False):
    """A product with fp32 sums. Triton's default would round fp32 operands to TF32."""
    if INTERPRETING and a.dtype == tl.float16:
        # Tensor cores add many terms before they round. NumPy rounds each, in its CPU's own order.
        product = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64)
        product = (product if accumulator is None else product + accumulator).to(tl.float32)
    elif INTERPRETING:  # it would multiply the raw bits of bf16
        product = tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator)
    elif a.dtype == tl.float32 and not ALLOW_TF32:
        product = tl.dot(a, b, accumulator, input_precision="tf32x3")
    else:
        product = tl.dot(a, b, accumulator)
    return product


@triton.jit
def packed_rows(offsets, request, tokens):
    """A request's first row and the one past its last. Clamped, so bad offsets stay inside the tensors."""
    start = tl.load(offsets.ptr + request * offsets.stride).to(tl.int64)
    end = tl.load(offsets.ptr + (request + 1) * offsets.stride).to(tl.int64)
    start = tl.minimum(tl.maximum(start, 0), tokens)
    return start, tl.minimum(tl.maximum(end, start), tokens)


@triton.jit
def owned_rows(start, end, request, requests, tokens):
    """The output rows that a request must fill: the first and last also zero those outside all sequences."""
    return tl.where(request == 0, 0, start), tl.where(request == requests - 1, tokens, end)


@triton.jit
def find_chunk(offsets, chunk, requests, CHUNK: tl.constexpr):
    """The request that a chunk number belongs to, and the chunk's place in it.

    Request n's chunks are numbered from `start // CHUNK + n`. That leaves room for all of them, and
    for at least one, so a grid of `tokens // CHUNK + requests` needs no lengths on the host.
    The place may lie past the request's end, or, should the offsets not start at 0, be negative.
    """
    low = 0
    high = requests
    first_chunk = tl.load(offsets.ptr).to(tl.int64) // CHUNK
    while high - low > 1:
        middle = (low + high) // 2
        number = tl.load(offsets.ptr + middle.to(tl.int64) * offsets.stride).to(tl.int64) // CHUNK + middle
        reached = number <= chunk
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
        first_chunk = tl.where(reached, number, first_chunk)
    return low.to(tl.int64), chunk - first_chunk


@triton.jit
def last_accepted(accepted, request, most):
    """Position of the last token kept from the previous step. A stale count is clamped to 1..most."""
    position = 0
    if accepted is not None:
        count = tl.load(accepted.ptr + request * accepted.stride)
        position = (tl.minimum(tl.maximum(count, 1), most) - 1).to(tl.int64)
    return position


@triton.jit
def find_slot(table, request, column):
    """A request's pool slot, and whether it is a real one rather than padding."""
    if table is None:
        slot = request
        real = request >= 0
    else:
        entry_ptr = table.ptr + request * table.request_stride + column * table.column_stride
        slot = tl.load(entry_ptr, mask=column < table.columns, other=-1).to(tl.int64)
        real = (slot >= 0) & (slot < table.pool_slots) & (slot != table.null_slot)
    return slot, real


@triton.jit
def link_ptr(links, request, draft):
    return links.ptr + request * links.request_stride + draft * links.draft_stride


@triton.jit
def parent_of(parents, request, draft):
    """A draft's parent, clamped to an earlier draft. The root's ancestors are -1, -2 and so on."""
    listed = (draft > 0) & (draft < parents.drafts)
    parent = tl.load(link_ptr(parents, request, draft), mask=listed, other=0).to(tl.int64)
    return tl.where(listed, tl.minimum(tl.maximum(parent, 0), draft - 1), draft - 1)
