"""The second launch on Hopper cards, written in Gluon, the dialect of Triton that leaves scheduling to us.

Blocks arrive by TMA in a ring of slots. A slot takes a step's keys and, once they are scored, its values.
The product with those values then runs on the tensor cores during the next step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .._common._device_gluon import relabel
from ._device_softmax import find_work, load_queries, result_rows, softmax_end, softmax_step
from ._device_tiles import SIZES, find_tile, position_of

SLOTS = gl.constexpr(3)  # with the queries 64 KiB at heads of 128, so that three programs fit on an SM
WARP_ROWS = gl.constexpr(16)
KEY_PHASE, VALUE_PHASE = gl.constexpr(0), gl.constexpr(1)  # of a slot's barrier

_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its older name


@gluon.jit(do_not_specialize=SIZES)
def hopper_attention_kernel(
    q,
    k,
    v,
    out_ptr,
    lse_ptr,
    lists_ptr,
    scale,
    query_offsets,
    key_offsets,
    queries,
    keys,
    sequences,
    tiles,
    capacity,
    key_heads,
    heads_together,
    parts,
    GROUP: gl.constexpr,
    D: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    NEGATE: gl.constexpr,
    ROWS: gl.constexpr,
    KEYS: gl.constexpr,
    BLOCK_D: gl.constexpr,
):
    head, tile, part, list_ptr, share = find_work(
        lists_ptr, tiles, capacity, key_heads, heads_together, parts
    )
    sizes = queries, keys, sequences
    first_row, end, query_span, key_span = find_tile(tile, query_offsets, key_offsets, sizes, GROUP, ROWS)
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_D, 16])
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // BLOCK_D, BLOCK_D // 8], [4, 1], [1, 0])
    STEPS: gl.constexpr = BLOCK_SIZE // KEYS
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY))
    channels = gl.arange(0, BLOCK_D, gl.SliceLayout(0, MEMORY)).to(gl.int64)[None, :]
    query = load_queries(q, head, rows, channels, query_span, GROUP, D, NEGATE)

    first, first_causal, last = share[0] * STEPS, share[1] * STEPS, share[2] * STEPS
    length = (key_span[1] - key_span[0]).to(gl.int32)
    if STEPS > 1 and first < last:  # Then only the last step can reach past the sequence's end.
        last -= (_first_key(list_ptr, last - 1, last, BLOCK_SIZE, KEYS) >= length).to(gl.int32)
    slots = gl.allocate_shared_memory(k.dtype, [SLOTS, 1, 1, KEYS, BLOCK_D], k.layout)
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    ring = slots, barriers, head[0], head[1], key_span[0].to(gl.int32)
    for n in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(n), count=1)
    fence_async_shared()
    for n in gl.static_range(SLOTS):
        _fill(ring, n, k, _first_key(list_ptr, first + n, last, BLOCK_SIZE, KEYS), first + n < last)
    query = gl.allocate_shared_memory(
        k.dtype, query.shape, gl.NVMMASharedLayout(k.layout.swizzle_byte_width, 16), query
    )
    fence_async_shared()

    score_rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    position = position_of(score_rows // GROUP, query_span, key_span).to(gl.int32)
    bit = 1 << (score_rows // GROUP - first_row // GROUP).to(lists_ptr.dtype.element_ty)
    tile_bits = _token_bits(first_row, 0, ROWS, GROUP, bit.dtype)
    warp_bits = _token_bits(first_row, _warp() * WARP_ROWS, WARP_ROWS, GROUP, bit.dtype)
    peak = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    total, weighted = gl.zeros_like(peak), gl.zeros([ROWS, BLOCK_D], gl.float32, SUMS)
    if first < last:
        first_key = _first_key(list_ptr, first, last, BLOCK_SIZE, KEYS)
        chose = gl.load(list_ptr + first // STEPS * 2 + 1) & bit != 0
        unused = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        key = _wait_for(ring, 0, KEY_PHASE).permute([1, 0])
        scores = warpgroup_mma(query, key, unused, use_acc=False)
        _fill(ring, 0, v, first_key, True)
        rule = position - first_key, first >= first_causal, chose, scale
        operand, peak, total, shrink = _weigh(scores, peak, total, rule, k.dtype, SUMS)
        previous = 0

        for step in range(first + 1, last):
            slot = gl.where(previous == SLOTS - 1, 0, previous + 1)
            first_key = _first_key(list_ptr, step, last, BLOCK_SIZE, KEYS)
            later_key = _first_key(list_ptr, step + SLOTS - 1, last, BLOCK_SIZE, KEYS)
            choosers = gl.load(list_ptr + step // STEPS * 2 + 1)
            key = _wait_for(ring, slot, KEY_PHASE).permute([1, 0])
            scoring = warpgroup_mma(query, key, unused, use_acc=False, is_async=True)
            summing = warpgroup_mma(operand, _wait_for(ring, previous, VALUE_PHASE), weighted, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[scoring])
            _fill(ring, slot, v, first_key, True)
            rule = position - first_key, step >= first_causal, choosers & bit != 0, scale
            if choosers == tile_bits:
                weights, peak, total, shrink = _weigh(scores, peak, total, rule, k.dtype, SUMS)
                weighted, operand = warpgroup_mma_wait(0, deps=[summing, operand])
                _fill(ring, previous, k, later_key, step + SLOTS - 1 < last)
                weighted, operand = weighted * shrink, weights
            else:  # A warp skips the softmax if none of its tokens chose the block.
                weighted, operand = warpgroup_mma_wait(0, deps=[summing, operand])
                _fill(ring, previous, k, later_key, step + SLOTS - 1 < last)
                operand = gl.zeros_like(operand)
                if choosers & warp_bits != 0:
                    operand, peak, total, shrink = _weigh(scores, peak, total, rule, k.dtype, SUMS)
                    weighted *= shrink
            previous = slot

        values = _wait_for(ring, previous, VALUE_PHASE)
        if key_offsets is not None:  # TMA gives zeros past the tensor's end, but not past a sequence's.
            _keep_rows(values, length - first_key, MEMORY)
        summing = warpgroup_mma(operand, values, weighted, is_async=True)
        weighted, operand = warpgroup_mma_wait(0, deps=[summing, operand])
    for n in gl.static_range(SLOTS):
        mbarrier.invalidate(barriers.index(n))

    factor, lse = softmax_end(peak, total)
    output = (weighted * gl.convert_layout(factor, gl.SliceLayout(1, SUMS))[:, None]).to(
        out_ptr.dtype.element_ty
    )
    places = result_rows(head, rows, key_heads, queries, part, parts, GROUP)[:, None] * D + channels
    inside = (rows // GROUP < end)[:, None] & (channels < D)
    gl.store(out_ptr + places, gl.convert_layout(output, MEMORY), inside, eviction_policy="evict_first")
    if lse_ptr is not None:
        lse_places = result_rows(head, score_rows, key_heads, queries, part, parts, GROUP)
        gl.store(lse_ptr + lse_places, lse, score_rows // GROUP < end)


@gluon.jit
def _first_key(list_ptr, step, last, BLOCK_SIZE: gl.constexpr, KEYS: gl.constexpr):
    STEPS: gl.constexpr = BLOCK_SIZE // KEYS
    return (
        gl.load(list_ptr + step // STEPS * 2, step < last, 0).to(gl.int32) * BLOCK_SIZE + step % STEPS * KEYS
    )


@gluon.jit
def _fill(ring, slot, source, first_key, wanted):
    slots, barriers, batch, head, key_start = ring
    barrier = barriers.index(slot)
    mbarrier.expect(barrier, source.block_type.nbytes, pred=wanted)
    _async_load(source, [batch, head, key_start + first_key, 0], barrier, slots.index(slot), pred=wanted)


@gluon.jit
def _wait_for(ring, slot, phase):
    slots, barriers = ring[0], ring[1]
    mbarrier.wait(barriers.index(slot), phase)
    return slots.index(slot).reshape([slots.shape[3], slots.shape[4]])


@gluon.jit
def _warp():
    """The shuffle tells the assembler that a warp's threads agree, and so branch together."""
    number: gl.constexpr = "mov.u32 $0, %tid.x; shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    return gl.inline_asm_elementwise(number, "=r", [], gl.int32, True, 1)


@gluon.jit
def _token_bits(first_row, offset, COUNT: gl.constexpr, GROUP: gl.constexpr, dtype: gl.constexpr):
    """The bits, in a block's mask, of the tokens in COUNT of the tile's rows."""
    row = first_row % GROUP + offset
    return (2 << ((row + COUNT - 1) // GROUP).to(dtype)) - (1 << (row // GROUP).to(dtype))


@gluon.jit
def _weigh(scores, peak, total, rule, dtype: gl.constexpr, SUMS: gl.constexpr):
    """`softmax_step`, laid out for the sums. Nothing passes between warps, so that each may skip it."""
    last_visible, is_causal, chose, scale = rule
    if is_causal:
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= last_visible[:, None], scores, float("-inf"))
    weights, peak, total, shrink = softmax_step(scores, peak, total, chose, scale)
    operand = relabel(weights.to(dtype), gl.DotOperandLayout(0, SUMS, 2))
    return operand, peak, total, relabel(shrink, gl.SliceLayout(1, SUMS))[:, None]


@gluon.jit
def _keep_rows(values, count, MEMORY: gl.constexpr):
    """Zero the other rows, as a weight of 0 would not hide the next sequence's NaN."""
    if count < values.shape[0]:
        row = gl.arange(0, values.shape[0], gl.SliceLayout(1, MEMORY))[:, None]
        loaded = values.load(MEMORY)
        values.store(gl.where(row < count, loaded, gl.zeros_like(loaded)))
        fence_async_shared()
