"""Saving the states that enter some of a sequence's chunks, for prefix caches.

A *save* is a tensor of states and its points, (first, row, count): from point `first` of the grid on, `count`
states go to the tensor, from `row` on. An empty tuple saves nothing.
"""

import triton
import triton.language as tl

from .._common._device import narrow
from .._common.delta_rule._device import state_ptr

GRID = tl.constexpr(64)  # tokens between the points where a state can be saved


@triton.jit
def points_of_one(places, request, IN_TOKENS: tl.constexpr):
    """The state at the request's entry in `places`."""
    first = tl.load(places.ptr + request * places.stride).to(tl.int64)
    wanted = first >= 0
    if IN_TOKENS:
        first, wanted = first // GRID, (first > 0) & (first % GRID == 0)
    return tl.maximum(first, 0), request, wanted.to(tl.int64)


@triton.jit
def points_of_all(rows, offsets, request, tokens, lanes):
    """The state at every point, after those of the earlier requests, for as long as `rows` last.

    `lanes` counts from 0, and is how many requests are read at a time.
    """
    if offsets is None:
        row = request * tl.cdiv(tokens, GRID)
    else:
        row = request * 0
        for block in range(0, request, lanes.shape[0]):
            earlier = block + lanes
            start_ptr, exists = offsets.ptr + earlier * offsets.stride, earlier < request
            lengths = tl.load(start_ptr + offsets.stride, exists, 0) - tl.load(start_ptr, exists, 0)
            row += tl.sum(tl.cdiv(tl.minimum(tl.maximum(lengths.to(tl.int64), 0), tokens), GRID), 0)
    return request * 0, row, rows - row


@triton.jit
def pause_for_one(points, begin, stop, SIZES: tl.constexpr):
    """The chunk that a request's one checkpoint enters, and whether it is in this range. If not, `begin`."""
    first, _, count = points
    chunk = tl.minimum(first, stop) * (GRID // SIZES.CHUNK)
    wanted = (count > 0) & (chunk >= begin) & (chunk < stop)
    return tl.where(wanted, chunk.to(tl.int32), begin), wanted


@triton.jit
def save_checkpoint(save, state, chunk, stop, head, rows, SIZES: tl.constexpr):
    """Store the state that enters `chunk`, if the save wants it. Returns the next such chunk, or `stop`."""
    if len(save) > 0:
        APART: tl.constexpr = GRID // SIZES.CHUNK
        first, _, count = save[1]
        values, in_values = rows
        point, keys = chunk // APART, tl.arange(0, state.shape[1]).to(tl.int64)
        inside = in_values[:, None] & (keys < SIZES.K)[None, :]
        save_if_wanted(save, state, 1.0, point, chunk % APART == 0, head, values, keys, inside)
        point = tl.maximum(point + 1, first)
        comes = (point - first < count) & (point < tl.cdiv(stop, APART))
        stop = tl.where(comes, (point * APART).to(tl.int32), stop)
    return stop


@triton.jit
def save_if_wanted(save, state, unit, point, on_grid, head, values, keys, inside):
    """Store the state at `point`, which counts in `unit`s."""
    if len(save) > 0:
        states, points = save
        first, row, count = points
        if (point >= first) & (point - first < count) & on_grid:
            stored = narrow(state * unit, states.ptr.dtype.element_ty)
            tl.store(state_ptr(states, row + point - first, head, values, keys), stored, inside)
