"""Prefill in one launch, on Hopper: producer warps prepare the chunks, and hand them to the scan's warps.

The records pass through a ring in shared memory, so there is no workspace. Giving warps different jobs takes
Gluon, Triton's lower-level language, in which each tile says how it is laid out over the threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common._device import narrow
from ..._common._device_gluon import grid
from ..._common.delta_rule._device import head_ptr, sequence_rows, state_ptr, zero_unused_rows
from .._device_checkpoints import points_of_all, points_of_one, save_if_wanted
from .._device_order import SORTED_TOGETHER, longest_first
from .._kernel_scan import find_state
from ._device_prepare import produce
from ._device_ring import SHIFT, SPAN, K, allocate_ring
from ._device_scan import sums_layout, walk_span


@gluon.jit(do_not_specialize=["chunk_state_rows", "requests", "tokens"])
def fused_kernel(
    q,
    k,
    v,
    g,
    beta,
    a_log,
    gate_bias,
    lower_bound,
    out,
    initial,
    final,
    checkpoints,
    checkpoint_places,
    chunk_states,
    chunk_state_rows,
    table,
    has_state,
    offsets,
    scale,
    requests,
    tokens,
    SETTINGS: gl.constexpr,
    IN_PLACE: gl.constexpr,
    PLACES_IN_TOKENS: gl.constexpr,
):
    """A program takes BLOCK_V rows of one head's state through one request."""
    BLOCK_V: gl.constexpr = SETTINGS.BLOCK_V
    BLOCKS: gl.constexpr = SETTINGS.V // BLOCK_V
    LANES: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [BLOCK_V // 16, 1], [1, 0])
    program = gl.program_id(0)
    first_value, head = program % BLOCKS * BLOCK_V, (program // BLOCKS % SETTINGS.HEADS).to(gl.int64)
    request = (program // (BLOCKS * SETTINGS.HEADS)).to(gl.int64)
    if offsets is not None:
        request = longest_first(offsets, request, requests, grid(SORTED_TOGETHER, SORTED_TOGETHER, LANES))
    batch, start, end = sequence_rows(offsets, request, tokens)
    slot, real, resumes = find_state(table, has_state, request)
    sequence = batch, head, start, gl.where(real, end - start, 0).to(gl.int32)

    one, every = (), ()
    if checkpoints is not None:
        one = checkpoints, points_of_one(checkpoint_places, request, PLACES_IN_TOKENS)
    if chunk_states is not None:
        lanes = gl.arange(0, 128, gl.SliceLayout(0, LANES))
        every = chunk_states, points_of_all(chunk_state_rows, offsets, request, tokens, lanes)
    # An empty request that resumes writes nothing, as its slot may now be another's.
    changed = real & ((end > start) | (resumes == 0) | (not IN_PLACE))

    ring = allocate_ring(SETTINGS.STAGES, BLOCK_V, SETTINGS.CHANNEL_GATE)
    work, route = (ring, sequence, first_value), (slot, resumes, changed)
    if SETTINGS.PRODUCERS == 1:
        gl.warp_specialize(
            [
                (_consume, (work, out, initial, final, route, one, every, SETTINGS)),
                (produce, (work, (q, k, v, g, beta), a_log, gate_bias, lower_bound, scale, 0, SETTINGS)),
            ],
            [4],
            [SETTINGS.REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (work, out, initial, final, route, one, every, SETTINGS)),
                (produce, (work, (q, k, v, g, beta), a_log, gate_bias, lower_bound, scale, 0, SETTINGS)),
                (produce, (work, (q, k, v, g, beta), a_log, gate_bias, lower_bound, scale, 1, SETTINGS)),
            ],
            [4, 4],
            [SETTINGS.REGISTERS, SETTINGS.REGISTERS],
        )

    values = (first_value + gl.arange(0, BLOCK_V, gl.SliceLayout(0, LANES))).to(gl.int64)
    out_ptr = head_ptr(out, batch, head) + values * out.channel_stride
    PACKED: gl.constexpr = offsets is not None
    zero_unused_rows(out_ptr, out.row_stride, True, request, requests, tokens, start, end, real, PACKED)


@gluon.jit
def _consume(work, out, initial, final, route, one, every, SETTINGS: gl.constexpr):
    _, sequence, first_value = work
    _, head, _, length = sequence
    slot, resumes, changed = route
    LAYOUT: gl.constexpr = sums_layout(SETTINGS.BLOCK_V, K)
    UNIT: gl.constexpr = 2.0**SHIFT if SETTINGS.CHANNEL_GATE else 1.0
    values = (first_value + gl.arange(0, SETTINGS.BLOCK_V, gl.SliceLayout(1, LAYOUT))).to(gl.int64)
    keys = gl.arange(0, K, gl.SliceLayout(0, LAYOUT)).to(gl.int64)
    if initial is not None:
        state = gl.load(state_ptr(initial, slot, head, values, keys), resumes, 0.0).to(gl.float32)
    else:
        state = gl.full([SETTINGS.BLOCK_V, K], 0.0, gl.float32, LAYOUT)

    state *= 1 / UNIT
    for turn in range(gl.cdiv(length, SPAN)):
        save_if_wanted(one, state, UNIT, turn, True, head, values, keys, True)
        save_if_wanted(every, state, UNIT, turn, True, head, values, keys, True)
        state = walk_span(state, work, turn, out, SETTINGS.CHANNEL_GATE)
    if final is not None:
        stored = narrow(state * UNIT, final.ptr.dtype.element_ty)
        gl.store(state_ptr(final, slot, head, values, keys), stored, changed)
