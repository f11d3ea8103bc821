"""The filter itself. Update and prefill share it, and so give the same bits."""

import triton
import triton.language as tl

from .._device import sigmoid


@triton.jit
def load_filter(weight, bias, channels, in_dim, WIDTH: tl.constexpr):
    """The taps, oldest first, and the bias, each as an fp32 row over `channels`."""
    taps = ()
    for tap in tl.static_range(WIDTH):
        tap_ptr = weight.ptr + channels * weight.row_stride + tl.cast(tap, tl.int64) * weight.column_stride
        taps += (tl.load(tap_ptr, mask=in_dim).to(tl.float32),)
    if bias is None:
        shift = tl.full(channels.shape, 0.0, tl.float32)
    else:
        shift = tl.load(bias.ptr + channels * bias.stride, mask=in_dim).to(tl.float32)
    return taps, shift


@triton.jit
def apply_filter(window, taps, shift, SILU: tl.constexpr):
    """One output from a window of inputs, oldest first."""
    y = shift
    for tap in tl.static_range(len(taps)):
        # An explicit fma leaves the compiler no choice of rounding.
        y = tl.fma(taps[tap], window[tap].to(tl.float32), y)
    if SILU:
        y *= sigmoid(y)
    return y
