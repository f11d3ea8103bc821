"""The tiles of the Hopper step. Each warp has a quarter of a head's channels, or of its values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ..._common._device_gluon import LEFT, SUMS, WARPS, as_right, axes, product, relabel
from .. import _settings
from .._device_log import split
from .._device_step import ROWS

SIZE = gl.constexpr(_settings.HOPPER_HEAD_SIZE)
QUARTER = gl.constexpr(SIZE // WARPS)
# As memory is best read: a thread has eight neighbours in each of two rows.
MEMORY = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 8, 4], [WARPS.value, 1, 1], [2, 1, 0]))


@gluon.jit
def memory_tile():
    """The rows and columns of a tile that is loaded or stored."""
    warps, rows, columns = axes(ROWS, QUARTER, MEMORY)
    return rows, warps * QUARTER + columns


@gluon.jit
def shuffled(tile, LAYOUT: gl.constexpr):
    """A thread keeps its numbers, and calls them the columns that LAYOUT gives it.

    Between MEMORY and SUMS, that swaps two digits of a column's number. Doing it again undoes it.
    """
    digits = tile.reshape([WARPS, ROWS, 4, 4, 2]).permute(0, 1, 3, 2, 4)
    return relabel(digits.reshape(tile.shape), LAYOUT)


@gluon.jit
def shuffled_numbers(columns):
    """The column that `shuffled` brings to each of these."""
    return columns % 2 + columns // 8 * 2 + columns // 2 % 4 * 8


@gluon.constexpr_function
def swizzled(dtype, columns):
    """Shared memory in which eight rows that are read together lie in different banks."""
    width = 128 // dtype.primitive_bitwidth
    rows_in_a_line = max(1, 8 * width // columns)
    return gl.SwizzledSharedLayout(width, rows_in_a_line, 8 // rows_in_a_line, [2, 1, 0])


@gluon.jit
def publish(tile):
    """Put each warp's tile where the others can read it."""
    return gl.allocate_shared_memory(tile.dtype, tile.shape, swizzled(tile.dtype, tile.shape[2]), tile)


@gluon.jit
def quarter_of(published, warp: gl.constexpr, LAYOUT: gl.constexpr):
    """One warp's tile, in every warp."""
    tile = published.slice(warp, 1).load(LAYOUT)
    return tile.broadcast_to(published.shape)


@gluon.jit
def multiply_parts(left, right, total):
    """Of two operands that each come in one bf16 part, or in two."""
    if len(left) == 2:
        total = mma_v2(left[1], right[0], mma_v2(left[0], right[1], total))
    return mma_v2(left[0], right[0], total)


@gluon.jit
def dot(a, b):
    """Of two tiles that are laid out as sums. Those in fp32 keep 16 bits."""
    if a.dtype == gl.float32:
        left, right = split(a), split(b)
        left, right = (
            (relabel(left[0], LEFT), relabel(left[1], LEFT)),
            (as_right(right[0]), as_right(right[1])),
        )
        result = multiply_parts(left, right, gl.zeros(b.shape, gl.float32, SUMS))
    else:
        result = product(a, b)
    return result


@gluon.jit
def sum_gates(chosen, gates, total=None):
    """Add the sums of `gates` [tokens, columns] that the rows of `chosen` pick out, to `total`."""
    ones = gl.where(chosen, 1.0, 0.0).to(gates.dtype).broadcast_to([WARPS, ROWS, ROWS])
    return product(ones, gates, total)
