"""Device code for KDA and Gated DeltaNet alike: one gate, one norm, one way to address tokens and states."""

import triton
import triton.language as tl

from .._device import exp, owned_rows, packed_rows, sigmoid

NORM_EPSILON = tl.constexpr(1e-6)
# A token's gate is raised to this. Its decay is zero in fp32 either way, and sums of gates stay small.
LOWEST_GATE = tl.constexpr(-110.0)


@triton.jit
def sequence_rows(offsets, request, tokens):
    """A request's index on the batch axis, its first row, and the one past its last."""
    if offsets is None:
        batch = request
        start = request * tokens
        end = start + tokens
    else:
        batch = request * 0
        start, end = packed_rows(offsets, request, tokens)
    return batch, start, end


@triton.jit
def head_ptr(tensor, batch, head):
    """Where one head of a `Tokens` view has its row 0."""
    return tensor.ptr + batch * tensor.batch_gap + head * tensor.head_stride


@triton.jit
def state_ptr(states, slot, head, values, keys):
    """A tile of one head's state: values down, keys across, whichever way round memory has them."""
    tile = values[:, None] * states.value_stride + keys[None, :] * states.key_stride
    return states.ptr + slot * states.slot_stride + head * states.head_stride + tile


@triton.jit
def diagonal(square):
    rows = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(rows[:, None] == rows[None, :], square, 0.0), 1)


@triton.jit
def inverse_norm(sum_of_squares):
    return tl.rsqrt(sum_of_squares + NORM_EPSILON)


@triton.jit
def load_gate(a_log, gate_bias, head, keys, in_keys):
    """A raw gate's rate for this head, and its bias for these keys."""
    rate = exp(tl.load(a_log.ptr + head * a_log.stride).to(tl.float32))
    bias = 0.0
    if gate_bias is not None:
        bias_ptr = gate_bias.ptr + head * gate_bias.row_stride + keys * gate_bias.column_stride
        bias = tl.load(bias_ptr, mask=in_keys, other=0.0).to(tl.float32)
    return rate, bias


@triton.jit
def log_decay(z, rate, lower_bound):
    """The log decay of a raw gate whose bias is already in z."""
    if lower_bound is not None:
        g = lower_bound * sigmoid(rate * z)
    else:
        # Softplus, arranged so that the exponential cannot overflow.
        g = -rate * (tl.maximum(z, 0.0) + tl.log(1.0 + exp(-tl.abs(z))))
    return g


@triton.jit
def zero_unused_rows(
    out_ptr, row_stride, in_values, request, requests, tokens, start, end, real, PACKED: tl.constexpr
):
    """Zero the output rows that a request owns but does not compute: all of them, if it is not `real`."""
    first, last = start, end
    if PACKED:
        first, last = owned_rows(start, end, request, requests, tokens)
    computed = tl.where(real, end - start, 0)
    for step in range(last - first - computed):
        row = first + step
        tl.store(out_ptr + tl.where(row < start, row, row + computed) * row_stride, 0.0, mask=in_values)
