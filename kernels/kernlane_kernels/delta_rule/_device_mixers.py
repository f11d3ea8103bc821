"""A chunk's mixers, T and P·T, and the triangular inverse behind them."""

import triton
import triton.language as tl

from .._common._device import dot, narrow
from .._common.delta_rule._device_solve import invert_unit_lower
from ._device_records import READ_OUT, SOLVE, store_field


@triton.jit
def store_mixers(mixers, key_overlap, query_overlap, beta, row_factor, CHUNK: tl.constexpr):
    """Turn a chunk's decayed products k·k and q·k into its mixers, and store them, T times `row_factor`."""
    dtype: tl.constexpr = mixers[0].dtype.element_ty
    times = tl.arange(0, CHUNK)
    overshoots = dtype != tl.float32 and tl.max(beta) > 1
    betas, square = (beta[:, None], beta[None, :]), (times[:, None], times[None, :])
    overlaps = key_overlap, query_overlap
    solve, read_out = make_mixers(overlaps, betas, row_factor, overshoots, square, dtype, dot)
    store_field(mixers, READ_OUT, times, read_out, CHUNK)
    store_field(mixers, SOLVE, times, solve, CHUNK)


@triton.jit
def make_mixers(overlaps, betas, row_factor, overshoots, square, dtype: tl.constexpr, dot: tl.constexpr):
    """`betas` and `square` give the beta and the number of each row, and of each column.

    With a beta above 1 a write `overshoots`. With similar keys, T's entries are then large and mostly cancel.
    """
    key_overlap, query_overlap = overlaps
    i, j = square
    lower = tl.where(j < i, betas[0] * key_overlap, 0.0)
    # The entries are of order 1, so fp16's three extra bits come for free.
    solve = invert_unit_lower(lower, i, j, tl.float32 if dtype == tl.float32 else tl.float16, dot) * betas[1]

    read_out = narrow(tl.where(j <= i, query_overlap, 0.0), dtype)
    if dtype != tl.float16:
        coarse = narrow(solve, dtype)
        product = dot(read_out, coarse)
        if overshoots:
            product = dot(read_out, narrow(solve - coarse.to(tl.float32), dtype), product)
        read_out = narrow(product, dtype)
    if overshoots:
        solve = _with_feedback(solve, lower, row_factor, i, dtype, dot)
    return narrow(solve * row_factor, dtype), read_out


@triton.jit
def _with_feedback(solve, lower, row_factor, i, dtype: tl.constexpr, dot: tl.constexpr):
    """T, nudged so that the errors of rounding it, times `row_factor`, do not add up in the state.

    Each row makes up for what the earlier ones will lose along its own key. With beta near 2, where that
    matters most, half of L is how much two keys have in common.
    """
    in_common, undo_factor = narrow(lower * 0.5, dtype), 1.0 / tl.maximum(row_factor, 1e-30)
    lost = narrow(tl.where(i < 0, solve, 0.0), dtype)  # zeros, laid out like T
    for row in range(solve.shape[1]):
        rounded = narrow(dot(in_common, lost, solve) * row_factor, dtype).to(tl.float32)
        lost = tl.where(i == row, narrow(solve - rounded * undo_factor, dtype), lost)
    return dot(in_common, lost, solve)
