"""Both factors of one frame and head in one program: X = (I + A)⁻¹, then diag(alpha)·X and B·X.

The tensor cores multiply fp16 here. Where fp32 accuracy is needed, an operand is scaled to fill fp16's
range and split into a high and a low half, and three products stand for one.
"""

import triton
import triton.language as tl

from .._common._device import INTERPRETING, dot

SIZE = tl.constexpr(128)
# X is at most 1, and so is a residual that can still converge. This lifts them to the top of fp16's range.
UNIT = tl.constexpr(2.0**13)
# Past this norm, fp16's rounding of X is magnified so much that the iteration is not worth trying.
LARGEST_ITERATED_NORM = tl.constexpr(8192.0)
MOST_REFINEMENTS = tl.constexpr(5)
# A refinement from a residual of this Frobenius norm leaves nothing but rounding.
CONVERGED_RESIDUAL = tl.constexpr(2.0**-10)


@triton.jit
def delta_factors_kernel(
    a_ptr, b_ptr, alpha_ptr, transition_ptr, injection_ptr, a_factor, b_factor, sm_count
):
    matrix = tl.program_id(0).to(tl.int64)
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    entries = matrix * SIZE * SIZE + i * SIZE + j

    estimate = _estimate_inverse(tl.load(a_ptr + entries) * a_factor)
    # One program fills an SM, so nothing else hides its loads. Fetch B, and A for the SM's next program.
    # Here, this program's own A has arrived, and the refinement is still to come.
    _prefetch(b_ptr + matrix * SIZE * SIZE, SIZE * SIZE)
    _prefetch(a_ptr + tl.minimum(matrix + sm_count, tl.num_programs(0) - 1) * SIZE * SIZE, SIZE * SIZE)
    inverse, converged = _refine(*estimate)
    if not converged:
        inverse = _invert_by_elimination(tl.load(a_ptr + entries) * a_factor)
    b = tl.load(b_ptr + entries)  # before the store, which would otherwise hold it up
    tl.store(transition_ptr + entries, tl.load(alpha_ptr + matrix * SIZE + i) * inverse)

    x_scale = _fp16_scale(tl.max(tl.abs(inverse)))
    x_high, x_low = _split(inverse * x_scale)
    b *= b_factor
    b_scale = _fp16_scale(tl.max(tl.abs(b), 1))[:, None]
    b_high, b_low = _split(b * b_scale)
    # X·Bᵀ rather than B·X: B is largest where A is, so it must meet X on the side that was refined.
    product = tl.trans(_split_dot(x_high, x_low, tl.trans(b_high), tl.trans(b_low)))
    tl.store(injection_ptr + entries, product * (1.0 / x_scale) * (1.0 / b_scale))


@triton.jit
def _estimate_inverse(a):
    """Newton-Schulz in fp16: X ← X + (I − X(I + A))·X, which squares the residual."""
    diagonal = tl.arange(0, SIZE)[:, None] == tl.arange(0, SIZE)[None, :]
    largest = tl.maximum(tl.max(tl.abs(a)), 2.0**-20)
    # The Frobenius norm, summed in integers so that the order of the sum, which follows alignment, is moot.
    levels = a * (256.0 / largest)
    squares = tl.sum(tl.where(levels * levels < 65536.0, levels * levels, 65536.0).to(tl.int32) + 1)
    norm = 1.0 + largest * tl.sqrt(squares / 65536.0)
    worth_trying = norm <= LARGEST_ITERATED_NORM
    a_scale = _fp16_scale(largest)
    a_high, a_low = _split(a * a_scale)
    unscale = 1.0 / a_scale

    # The eigenvalues of X(I + A) lie in [lowest, 1]. Stretching X before each step lifts the low ones
    # nearly fourfold, where the plain step only doubles them. The first step needs no product.
    stretch, lowest = _stretch(1.0 / norm)
    guess = stretch / norm
    stretch, lowest = _stretch(lowest)
    rough = tl.fma(a_high.to(tl.float32), -guess * unscale, tl.where(diagonal, 2.0 - guess, 0.0))
    rough = (rough * (guess * stretch * UNIT)).to(tl.float16)
    for _ in range(tl.where(worth_trying, _count_steps(1.0 / norm) - 1, 0)):
        stretch, lowest = _stretch(lowest)
        near_identity = tl.fma(dot(rough, a_high), unscale, rough.to(tl.float32)).to(tl.float16)
        stepped = tl.fma(dot(near_identity, rough), -0.5 / UNIT, rough.to(tl.float32))
        rough = (stepped * (2.0 * stretch)).to(tl.float16)
    return rough, a_high, a_low, unscale, worth_trying


@triton.jit
def _refine(rough, a_high, a_low, unscale, worth_trying):
    """The same steps, with residuals of fp32's accuracy. Says whether they converged."""
    diagonal = tl.arange(0, SIZE)[:, None] == tl.arange(0, SIZE)[None, :]
    inverse = rough.to(tl.float32)
    converged = False
    refinements = 0
    while worth_trying & (converged == 0) & (refinements < MOST_REFINEMENTS):
        high, low = _split(inverse)
        product = _split_dot(high, low, a_high, a_low)
        residual = tl.fma(product, -unscale, tl.where(diagonal, UNIT, 0.0) - inverse)
        converged = tl.sum(tl.sum(residual * residual, 1)) <= (CONVERGED_RESIDUAL * UNIT) ** 2
        inverse = tl.fma(dot(residual.to(tl.float16), high), 1.0 / UNIT, inverse)
        refinements += 1
    return inverse * (1.0 / UNIT), converged


@triton.jit
def _stretch(lowest):
    """The best factor for eigenvalues in [lowest, 1], and where the next step takes the lowest.

    It stays clear of 2, where rounding could push the largest eigenvalue through zero.
    """
    stretch = tl.minimum(2.0 / (1.0 + lowest), 1.85)
    return stretch, stretch * lowest * (2.0 - stretch * lowest)


@triton.jit
def _count_steps(lowest):
    """How many steps bring the eigenvalues within 2% of 1."""
    steps = 0
    while (lowest < 0.98) & (lowest > 0):
        _, lowest = _stretch(lowest)
        steps += 1
    return steps


@triton.jit
def _invert_by_elimination(a):
    """Gauss-Jordan in fp32, in place. All NaN unless I + A is positive definite."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    matrix = a + (i == j).to(tl.float32)
    for step in range(SIZE):
        row = tl.sum(tl.where(i == step, matrix, 0.0), 0)[None, :]
        column = tl.sum(tl.where(j == step, matrix, 0.0), 1)[:, None]
        pivot = tl.sum(tl.where(j == step, row, 0.0))
        pivot = tl.where((pivot > 0) & (pivot < float("inf")), pivot, float("nan"))
        row = tl.div_rn(tl.where(j == step, 1.0, row), pivot)
        matrix = tl.where(i == step, row, tl.fma(-column, row, tl.where(j == step, 0.0, matrix)))
    return matrix


@triton.jit
def _prefetch(ptr, COUNT: tl.constexpr):
    """Start bringing COUNT fp32 numbers into L2. Unlike an early load, this takes no registers."""
    if not INTERPRETING:
        pieces = ptr + tl.arange(0, COUNT // 16) * 16  # an address for each 64 bytes
        # Inline assembly must name an output, so a comment does.
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pieces], tl.int32, False, 1)


@triton.jit
def _fp16_scale(largest):
    """The power of two that brings `largest` into [2^13, 2^14), and so changes no bit of a mantissa."""
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) & 0xFF
    return (tl.minimum(127 + 13 + 127 - exponent, 250) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _split(x):
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _split_dot(a_high, a_low, b_high, b_low):
    """The small terms first: tensor cores truncate as they add."""
    return dot(a_high, b_high, dot(a_high, b_low, dot(a_low, b_high)))
