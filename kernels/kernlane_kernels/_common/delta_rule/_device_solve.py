"""The triangular inverse that turns a run of delta-rule steps into matrix products."""

import triton
import triton.language as tl

from .._device import dot


@triton.jit
def invert_unit_lower(lower, dtype: tl.constexpr, SIZE: tl.constexpr):
    """(I + lower)⁻¹, by doubling the size of the inverted diagonal blocks.

    Where X inverts two neighbouring blocks, the block below and between them is that of −X·lower·X.
    A power series would take fewer products, but cancels catastrophically when a key repeats.
    """
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    lower = lower.to(dtype)
    for level in tl.static_range(1, SIZE.bit_length() - 1):
        blocks = inverse.to(dtype)
        between = dot(dot(blocks, lower).to(dtype), blocks)
        inverse = tl.where((i ^ j) >> level == 1, -between, inverse)
    return inverse
