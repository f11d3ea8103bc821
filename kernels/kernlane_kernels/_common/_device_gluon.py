"""Device code that the Gluon kernels share: small products, with each of four warps on a tile of its own.

Such tiles are [warp, row, column], and have 16 rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

# Triton 3.9 has renamed it.
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

WARPS = gl.constexpr(4)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [WARPS.value, 1, 1], [1, 16, 8]))
LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, SUMS.value, 2)) for side in range(2))


@gluon.jit
def relabel(tile, LAYOUT: gl.constexpr):
    """A change of layout that moves nothing between threads, or does not compile."""
    return gl.convert_layout(tile, LAYOUT, assert_trivial=True)


@gluon.jit
def grid(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def axes(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    warps, rows = grid(WARPS, ROWS, gl.SliceLayout(2, LAYOUT))
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return warps[:, :, None], rows[:, :, None], columns[None, None, :]


@gluon.jit
def diagonal(squares):
    _, i, j = axes(squares.shape[1], squares.shape[2], SUMS)
    return gl.sum(gl.where(i == j, squares, 0.0), 2)[:, :, None]


@gluon.jit
def as_columns(rows):
    return gl.convert_layout(rows.permute(0, 2, 1), SUMS)


@gluon.jit
def overlap(a, b, total):
    """Add the products of the rows of `a` with those of `b`."""
    return mma_v2(a, relabel(b.permute(0, 2, 1), RIGHT), total)


@gluon.jit
def product(a, b, total=None):
    """Of two 16-bit tiles that are laid out as sums."""
    start = gl.zeros(b.shape, gl.float32, SUMS) if total is None else total
    return mma_v2(relabel(a, LEFT), as_right(b), start)


@gluon.jit
def as_right(tile):
    """One instruction transposes a block of 8 × 8. Triton would go through shared memory."""
    transpose: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    blocks = gl.inline_asm_elementwise(transpose, "=r,r", [tile], tile.dtype, True, 2)
    blocks = blocks.reshape([WARPS, 2, 8, tile.shape[2] // 8, 8])
    return relabel(blocks.permute(0, 1, 4, 3, 2).reshape(tile.shape), RIGHT)
