"""A layout of the fused prefill that Gluon has no name for."""

from triton.experimental.gluon import language as gl


def operands_in_order(registers: list[list[int]], rows: int, columns: int) -> gl.constexpr:
    """A step's operands, `rows` for each warp, with the registers in the order that a product takes them.

    Shared memory is read and written four registers at a time, and any other order would cost copies.
    """
    lanes, warps = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], [[rows, 0], [2 * rows, 0]]
    return gl.constexpr(gl.DistributedLinearLayout(registers, lanes, warps, [], [4 * rows, columns]))
