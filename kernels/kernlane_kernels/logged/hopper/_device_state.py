"""One head's state in shared memory: fetching it, folding the log into it, and reading from it.

It is [warp, value, channel], with each warp's values in the order of `shuffled`.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

from ..._common._device import narrow
from ..._common._device_gluon import LEFT, RIGHT, SUMS, WARPS, as_right, axes, relabel, start_copy
from .._device_log import load_part, split
from .._device_step import ROWS
from .._settings import HOPPER_HEAD_SIZE
from ._device_tiles import (
    MEMORY,
    QUARTER,
    SIZE,
    memory_tile,
    multiply_parts,
    publish,
    quarter_of,
    shuffled,
    shuffled_numbers,
    sum_gates,
    swizzled,
)


@gluon.constexpr_function
def _whole_rows(dtype):
    width = 128 // dtype.primitive_bitwidth
    lanes = HOPPER_HEAD_SIZE // width
    return gl.BlockedLayout([1, 1, width], [1, 32 // lanes, lanes], [4, 1, 1], [2, 1, 0])


@gluon.jit
def _locate(pool, owner):
    slot, head = owner
    warps, values, channels = axes(QUARTER, SIZE, _whole_rows(pool.ptr.dtype.element_ty))
    values = (warps * QUARTER + shuffled_numbers(values)).to(gl.int64)
    tile = values * pool.value_stride + channels.to(gl.int64) * pool.key_stride
    return pool.ptr + slot * pool.slot_stride + head * pool.head_stride + tile


@gluon.jit
def start_fetch(pool, owner, ALIGNED: gl.constexpr):
    dtype: gl.constexpr = pool.ptr.dtype.element_ty
    state = gl.allocate_shared_memory(dtype, [WARPS, QUARTER, SIZE], swizzled(dtype, SIZE))
    if ALIGNED:
        start_copy(state, _locate(pool, owner))
    else:
        state.store(gl.load(_locate(pool, owner)))
    async_copy.commit_group()
    return state


@gluon.jit
def _await_fetch():
    async_copy.wait_group(0)
    tl.debug_barrier()


@gluon.jit
def recall(state, rows):
    """What `rows` [channels] read from the state [values]. fp32 is multiplied as TF32."""
    WIDTH: gl.constexpr = 32 // state.dtype.primitive_bitwidth
    rows = publish(shuffled(narrow(rows, state.dtype), MEMORY))
    _await_fetch()
    recalled = gl.zeros([WARPS, ROWS, QUARTER], gl.float32, SUMS)
    for quarter in gl.static_range(WARPS):
        channels = state.slice(quarter * QUARTER, QUARTER, dim=2).permute((0, 2, 1))
        left = quarter_of(rows, quarter, gl.DotOperandLayout(0, SUMS, WIDTH))
        recalled = mma_v2(left, channels.load(gl.DotOperandLayout(1, SUMS, WIDTH)), recalled)
    return recalled


@gluon.jit
def fold(state, pool, owner, entries, kept, SIZES: gl.constexpr):
    """Replace the state, here and in the pool, by the one after the first `kept` entries."""
    PARTS: gl.constexpr = SIZES.PARTS
    tile = memory_tile()
    _, i, j = axes(ROWS, ROWS, SUMS)
    keys = shuffled(load_part(entries[0], 0, kept, tile, SIZE), SUMS).to(gl.float32)
    gate_tile = tile if SIZES.GATES > 1 else (tile[0], tile[0] * 0)
    since_entry, both_parts, updates = gl.zeros_like(keys), 0.0, ()
    for part in gl.static_range(PARTS):
        gates = load_part(entries[2], part, kept, gate_tile, SIZES.GATES).broadcast_to(keys.shape)
        since_entry = sum_gates(j > i, shuffled(gates, SUMS), since_entry)
        both_parts += gates.to(gl.float32)
        update = as_right(shuffled(load_part(entries[1], part, kept, tile, SIZE), SUMS))
        updates += (relabel(update.permute(0, 2, 1), LEFT),)
    decays = publish(gl.exp2(gl.sum(both_parts, 1))[:, None, :])
    parts, written = split(shuffled(keys * gl.exp2(since_entry), MEMORY)), ()
    for part in gl.static_range(PARTS):
        written += (publish(parts[part]),)

    _await_fetch()
    for quarter in gl.static_range(WARPS):
        channels, right = state.slice(quarter * QUARTER, QUARTER, dim=2), ()
        for part in gl.static_range(PARTS):
            right += (quarter_of(written[part], quarter, RIGHT),)
        decayed = channels.load(SUMS).to(gl.float32) * quarter_of(decays, quarter, SUMS)
        channels.store(narrow(multiply_parts(updates, right, decayed), state.dtype))
    gl.store(_locate(pool, owner), state.load(_whole_rows(state.dtype)))
