"""Keeping an fp32 state within the range of fp16 operands."""

import triton
import triton.language as tl

FP16_PEAK = tl.constexpr(1024.0)  # leaves room for sums over the keys


@triton.jit
def row_scales(state):
    """For each row, the power of two that brings it under FP16_PEAK, or 1, and its inverse.

    The rows never mix, so one can be scaled together with its values, and scaled back with its outputs.
    """
    peak = tl.maximum(tl.max(tl.abs(state), 1), FP16_PEAK / 2)[:, None]
    power = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)  # no mantissa
    return FP16_PEAK / 2 / power, power * (2 / FP16_PEAK)
