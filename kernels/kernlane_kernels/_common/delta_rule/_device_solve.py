"""The triangular inverse that turns a run of delta-rule steps into matrix products."""

import triton
import triton.language as tl


@triton.jit
def invert_unit_lower(lower, i, j, dtype: tl.constexpr, dot: tl.constexpr):
    """(I + lower)⁻¹, by doubling the size of the inverted diagonal blocks.

    Where X inverts two neighbouring blocks, the block below and between them is that of −X·lower·X.
    A power series would take fewer products, but cancels catastrophically when a key repeats.
    The caller gives the rows `i`, the columns `j` and the product, as Gluon has its own.
    """
    SIZE: tl.constexpr = lower.shape[1].value
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    lower = lower.to(dtype)
    for level in tl.static_range(1, SIZE.bit_length() - 1):
        blocks = inverse.to(dtype)
        between = dot(dot(blocks, lower).to(dtype), blocks)
        inverse = tl.where((i ^ j) >> level == 1, -between, inverse)
    return inverse
