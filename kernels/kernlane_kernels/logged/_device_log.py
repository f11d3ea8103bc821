"""One head's log: its cursor, reading and writing its entries, and folding them into the state.

A number is kept as its nearest bf16 and, if the log has two `PARTS`, the bf16 of what that leaves over.
A step in bf16 reads only the first part, which halves its traffic. A fold reads both.
"""

import triton
import triton.language as tl

from .._common._device import dot, narrow
from .._common.delta_rule._device import state_ptr
from . import _settings

ENTRIES = tl.constexpr(_settings.ENTRIES)


@triton.jit
def find_log(keys, updates, gates, cursors, slot, head, SIZES: tl.constexpr):
    """Where one head of a slot has its keys, updates and gates, and where its cursor."""
    rows = head * (SIZES.PARTS * ENTRIES)
    entries = (
        keys.ptr + slot * keys.stride + rows * SIZES.K,
        updates.ptr + slot * updates.stride + rows * SIZES.V,
        gates.ptr + slot * gates.stride + rows * SIZES.GATES,
    )
    return entries, cursors.ptr + slot * cursors.stride + head * 2


@triton.jit
def count_kept(cursor_ptr, accepted, request):
    """How many entries stand once the previous step's rejected drafts are dropped."""
    settled, drafts = tl.load(cursor_ptr), tl.load(cursor_ptr + 1)
    if accepted is not None:
        count = tl.load(accepted.ptr + request * accepted.stride)
        drafts = tl.minimum(tl.maximum(count, 1), drafts).to(tl.int32)
    return tl.minimum(tl.maximum(settled + drafts, 0), ENTRIES)  # even a spoilt cursor stays inside the log


@triton.jit
def move_cursor(cursor_ptr, settled, drafts):
    tl.debug_barrier()  # every warp has read the old one
    tl.store(cursor_ptr, settled)
    tl.store(cursor_ptr + 1, drafts)


@triton.jit
def tile_of(ROWS: tl.constexpr, columns):
    """A tile's rows and columns. What takes such a pair also serves Gluon, which makes its own."""
    return tl.arange(0, ROWS)[:, None], columns[None, :]


@triton.jit
def within(columns, SIZE: tl.constexpr):
    """The second term lets the compiler drop the mask."""
    return (columns < SIZE) | (SIZE & (SIZE - 1) == 0)


@triton.jit
def load_part(entries_ptr, part, kept, tile, SIZE: tl.constexpr):
    """One part of the first `kept` entries, and zeros below them."""
    rows, columns = tile
    tile_ptr = entries_ptr + ((part * ENTRIES + rows) * SIZE + columns)
    return tl.load(tile_ptr, (rows < kept) & within(columns, SIZE), 0.0)


@triton.jit
def load_entries(entries_ptr, kept, tile, SIZE: tl.constexpr, PARTS: tl.constexpr):
    """The sum of the first PARTS parts: bf16 for one, and fp32 for two."""
    entries = load_part(entries_ptr, 0, kept, tile, SIZE)
    if PARTS == 2:
        entries = entries.to(tl.float32) + load_part(entries_ptr, 1, kept, tile, SIZE).to(tl.float32)
    return entries


@triton.jit
def store_entries(entries_ptr, place, length, tile, numbers, SIZE: tl.constexpr, PARTS: tl.constexpr):
    """Store the first `length` rows of `numbers`, from entry `place`."""
    rows, columns = tile
    tile_ptr = entries_ptr + ((place + rows) * SIZE + columns)
    inside = (rows < length) & within(columns, SIZE)
    nearest, rest = split(numbers.to(tl.float32))
    tl.store(tile_ptr, nearest, inside)
    if PARTS == 2:
        tl.store(tile_ptr + ENTRIES * SIZE, rest, inside)


@triton.jit
def split(x):
    nearest = narrow(x, tl.bfloat16)
    return nearest, narrow(x - nearest.to(tl.float32), tl.bfloat16)


@triton.jit
def head_decays(entries, kept, SIZES: tl.constexpr):
    """With one gate for each head: the base-2 log decay since each entry, and since the state was frozen."""
    rows = tl.arange(0, ENTRIES)
    gates = tl.load(entries[2] + rows, rows < kept, 0.0).to(tl.float32)
    if SIZES.PARTS == 2:
        gates += tl.load(entries[2] + ENTRIES + rows, rows < kept, 0.0).to(tl.float32)
    return tl.sum(tl.where(rows[None, :] > rows[:, None], gates[None, :], 0.0), 1), tl.sum(gates)


@triton.jit
def sum_gates(gates, chosen, total=None):
    """Add the sums of `gates` [channels, tokens] that the columns of `chosen` pick out, to `total`.

    Unlike a difference of running sums, this cannot lose a small gate behind a huge one.
    """
    return dot(gates, chosen.to(tl.float32).to(gates.dtype), total)


@triton.jit
def start_fold(entries, kept, SIZES: tl.constexpr):
    """What `fold_slice` needs for every slice: the parts of the updates, and for one gate a head, decays."""
    tile = tile_of(ENTRIES, tl.arange(0, SIZES.BLOCK_V))
    nearest = tl.trans(load_part(entries[1], 0, kept, tile, SIZES.V))
    rest = tl.trans(load_part(entries[1], 1, kept, tile, SIZES.V)) if SIZES.PARTS == 2 else nearest
    return (nearest, rest), head_decays(entries, kept, SIZES) if SIZES.GATES == 1 else (0.0, 0.0)


@triton.jit
def fold_slice(state, entries, kept, started, channels, SIZES: tl.constexpr, KEY_PARTS: tl.constexpr):
    """Some key channels of the state after the first `kept` entries, in fp32."""
    updates, decays = started
    tile = tile_of(ENTRIES, channels)
    if SIZES.GATES == 1:
        since_entry, since_frozen = decays[0][None, :], decays[1]
    else:
        i, j = tl.arange(0, ENTRIES)[:, None], tl.arange(0, ENTRIES)[None, :]
        gates = tl.trans(load_part(entries[2], 0, kept, tile, SIZES.K))
        since_entry, gates = sum_gates(gates, i > j), gates.to(tl.float32)
        if SIZES.PARTS == 2:
            rest = tl.trans(load_part(entries[2], 1, kept, tile, SIZES.K))
            since_entry, gates = sum_gates(rest, i > j, since_entry), gates + rest.to(tl.float32)
        since_frozen = tl.sum(tl.where(j == 0, since_entry + gates, 0.0), 1)[None, :]
    keys = tl.trans(load_entries(entries[0], kept, tile, SIZES.K, KEY_PARTS)).to(tl.float32)
    nearest, rest = split(keys * tl.exp2(since_entry))
    state = state.to(tl.float32) * tl.exp2(since_frozen)
    if SIZES.PARTS == 2:
        state = dot(updates[1], tl.trans(nearest), dot(updates[0], tl.trans(rest), state))
    return dot(updates[0], tl.trans(nearest), state)


@triton.jit
def locate_slice(pool, slot, head, channels, SIZES: tl.constexpr):
    """Some key channels of one head's state, and their mask."""
    values = tl.arange(0, SIZES.BLOCK_V)
    slice_ptr = state_ptr(pool, slot, head, values.to(tl.int64), channels.to(tl.int64))
    return slice_ptr, within(values, SIZES.V)[:, None] & within(channels, SIZES.K)[None, :]


@triton.jit
def replace_slice(slice_ptr, state, inside):
    # Triton does not load ahead in a loop that has a barrier, so there is one only where it is needed.
    if state.shape[0] < 64:
        tl.debug_barrier()  # several warps hold each element of so small a tile, and all have now read it
    tl.store(slice_ptr, narrow(state, slice_ptr.dtype.element_ty), inside)
