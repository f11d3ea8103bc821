"""The products of a logged step.

The step's keys are stacked on its queries, as the 16 rows of one tile, so that one pass over the state serves
both. The rows stay as they came, and their norms are applied at the end. For each row, a sweep finds:

- `recalled` [values, rows]: what the row reads from the frozen state;
- `cross` [entries, rows]: its decayed product with each logged key;
- `overlap` [rows, rows]: its decayed product with each earlier key of this step.
"""

import triton
import triton.language as tl

from .._common._device import LOG2_E, dot, find_slot, narrow
from .._common.delta_rule._device import (
    LOWEST_GATE,
    head_ptr,
    load_gate,
    log_decay,
    sequence_rows,
    zero_unused_rows,
)
from .._common.delta_rule._device_solve import invert_unit_lower
from . import _settings
from ._device_log import (
    ENTRIES,
    fold_slice,
    load_entries,
    locate_slice,
    replace_slice,
    start_fold,
    store_entries,
    sum_gates,
    tile_of,
    within,
)

DRAFTS = tl.constexpr(_settings.MOST_DRAFTS)
ROWS = tl.constexpr(2 * _settings.MOST_DRAFTS)


@triton.jit
def find_head(SIZES: tl.constexpr):
    """This program's request and head."""
    program = tl.program_id(0)
    return (program // SIZES.HEADS).to(tl.int64), (program % SIZES.HEADS).to(tl.int64)


@triton.jit
def find_step(table, offsets, tokens, SIZES: tl.constexpr):
    """This program's request, head and slot, whether that is a real one, and the request's rows."""
    request, head = find_head(SIZES)
    batch, start, end = sequence_rows(offsets, request, tokens)
    slot, real = find_slot(table, request, 0)
    return request, head, slot, real & (end - start <= DRAFTS), (batch, start, end)


@triton.jit
def rows_ptr(tensor, step, head, tile):
    """Some rows of one head of a `Tokens` view. From row DRAFTS on, the step's tokens come again."""
    batch, start, _ = step
    rows, channels = tile
    places = (rows % DRAFTS).to(tl.int64) * tensor.row_stride + channels.to(tl.int64) * tensor.channel_stride
    return head_ptr(tensor, batch, head) + start * tensor.row_stride + places


@triton.jit
def has_token(step, tile, SIZE: tl.constexpr):
    """The second term lets the compiler drop the rows that never have one."""
    rows, channels = tile
    return (rows < step[2]) & (rows < DRAFTS) & within(channels, SIZE)


@triton.jit
def load_rows(tensor, step, head, tile, SIZE: tl.constexpr):
    """A row for each of the step's tokens, and zeros below them."""
    return tl.load(rows_ptr(tensor, step, head, tile), has_token(step, tile, SIZE), 0.0)


@triton.jit
def load_column(tensor, step, head, rows):
    """One fp32 number for each row."""
    batch, start, length = step
    tokens = rows % DRAFTS
    column_ptr = head_ptr(tensor, batch, head) + (start + tokens) * tensor.row_stride
    return tl.load(column_ptr, tokens < length, 0.0).to(tl.float32)


@triton.jit
def load_stacked(q, k, step, head, tile, SIZES: tl.constexpr):
    rows, channels = tile
    inside = (rows % DRAFTS < step[2]) & within(channels, SIZES.K)
    k_ptr, q_ptr = rows_ptr(k, step, head // SIZES.GROUP, tile), rows_ptr(q, step, head // SIZES.GROUP, tile)
    if k.ptr.dtype == q.ptr.dtype:
        stacked = tl.load(tl.where(rows < DRAFTS, k_ptr, q_ptr), inside, 0.0)
    else:
        keys, queries = tl.load(k_ptr, inside, 0.0), tl.load(q_ptr, inside, 0.0)
        stacked = tl.where(rows < DRAFTS, keys.to(tl.float32), queries.to(tl.float32))
    return stacked


@triton.jit
def store_output(out, step, head, tile, results, SIZE: tl.constexpr):
    """The results of the queries' rows."""
    rows, values = tile
    is_output = (rows >= DRAFTS) & (rows < step[2] + DRAFTS) & within(values, SIZE)
    tl.store(rows_ptr(out, step, head, tile), narrow(results, out.ptr.dtype.element_ty), is_output)


@triton.jit
def zero_unused_output(out, request, head, real, span, values, offsets, requests, tokens, SIZE: tl.constexpr):
    batch, start, end = span
    out_ptr = head_ptr(out, batch, head) + values.to(tl.int64) * out.channel_stride
    PACKED: tl.constexpr = offsets is not None
    zero_unused_rows(
        out_ptr, out.row_stride, values < SIZE, request, requests, tokens, start, end, real, PACKED
    )


@triton.jit
def activate(gates, a_log, gate_bias, lower_bound, head, channels, inside, RULE: tl.constexpr):
    """Gates as base-2 log decays, and zero outside."""
    if a_log is not None:
        rate, bias = load_gate(
            a_log, gate_bias, head, tl.broadcast_to(channels.to(tl.int64), inside.shape), inside
        )
        gates = log_decay(gates + bias, rate, lower_bound)
    if not RULE.BOUNDED:
        gates = tl.maximum(gates, LOWEST_GATE, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(inside, gates * LOG2_E, 0.0)


@triton.jit
def _channel_gates(
    g, a_log, gate_bias, lower_bound, step, head, channels, SIZES: tl.constexpr, RULE: tl.constexpr
):
    tile = tile_of(DRAFTS, channels)
    gates = load_rows(g, step, head, tile, SIZES.K).to(tl.float32)
    return activate(gates, a_log, gate_bias, lower_bound, head, tile[1], has_token(step, tile, SIZES.K), RULE)


@triton.jit
def sweep(
    q,
    k,
    g,
    a_log,
    gate_bias,
    lower_bound,
    pool,
    step,
    owner,
    entries,
    kept,
    SIZES: tl.constexpr,
    RULE: tl.constexpr,
    FOLDS: tl.constexpr,
):
    """Pass over the state once. With FOLDS, also replace it by the state after the `kept` entries.

    With one gate for each head, the decays come out of the sums, so only an undecayed `recalled` is found.
    Otherwise this also logs the step's gates.
    """
    SLICE: tl.constexpr = SIZES.FOLDING_KEYS if FOLDS else SIZES.KEYS
    STAGES: tl.constexpr = SIZES.FOLDING_STAGES if FOLDS else SIZES.STAGES
    ON_STATE: tl.constexpr = pool.ptr.dtype.element_ty if RULE.IN_BF16 else tl.float32
    PARTS: tl.constexpr = 1 if RULE.IN_BF16 else SIZES.PARTS
    slot, head = owner
    recalled = tl.full((SIZES.BLOCK_V, ROWS), 0.0, tl.float32)
    cross, overlap = tl.full((ROWS, ROWS), 0.0, tl.float32), tl.full((ROWS, ROWS), 0.0, tl.float32)
    if FOLDS:
        started = start_fold(entries, kept, SIZES)

    for first in tl.range(0, SIZES.K, SLICE, num_stages=STAGES):
        channels = first + tl.arange(0, SLICE)
        stacked = tl.trans(load_stacked(q, k, step, head, tile_of(ROWS, channels), SIZES))
        slice_ptr, in_slice = locate_slice(pool, slot, head, channels, SIZES)
        state = tl.load(slice_ptr, in_slice, 0.0)
        if SIZES.GATES > 1:
            gates = _channel_gates(g, a_log, gate_bias, lower_bound, step, head, channels, SIZES, RULE)
            logged_keys = tl.trans(load_entries(entries[0], kept, tile_of(ENTRIES, channels), SIZES.K, PARTS))
            logged_gates = tl.trans(
                load_entries(entries[2], kept, tile_of(ENTRIES, channels), SIZES.K, PARTS)
            )
            stacked, cross, overlap = _decay_channels(
                stacked.to(tl.float32), gates, logged_keys, logged_gates, cross, overlap, RULE
            )
        on_state = narrow(stacked.to(tl.float32), ON_STATE)
        recalled = dot(state.to(ON_STATE), on_state, recalled, ALLOW_TF32=RULE.IN_BF16)
        if FOLDS:
            state = fold_slice(state, entries, kept, started, channels, SIZES, PARTS)
            replace_slice(slice_ptr, state, in_slice)
        elif SIZES.GATES > 1:
            store_entries(entries[2], kept, step[2], tile_of(DRAFTS, channels), gates, SIZES.K, SIZES.PARTS)

    if FOLDS and SIZES.GATES > 1:
        channels = tl.arange(0, SIZES.BLOCK_K)
        gates = _channel_gates(g, a_log, gate_bias, lower_bound, step, head, channels, SIZES, RULE)
        tl.debug_barrier()  # every warp has read the entries that these replace
        store_entries(entries[2], 0, step[2], tile_of(DRAFTS, channels), gates, SIZES.K, SIZES.PARTS)
    return recalled, cross, overlap


@triton.jit
def _decay_channels(stacked, gates, logged_keys, logged_gates, cross, overlap, RULE: tl.constexpr):
    """Add some channels to `cross` and `overlap`, and decay the rows back to when the state was frozen.

    Channels run down and tokens across here, so that the warps share the work instead of repeating it.
    """
    dtype: tl.constexpr = tl.bfloat16 if RULE.IN_BF16 else tl.float32
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    token = j % DRAFTS
    # Gates are small enough for fp16, and an exponential would magnify bf16's coarser rounding.
    gates = gates.to(tl.float16 if RULE.IN_BF16 else tl.float32)
    # A product sums over at least 16 terms, so the gates come twice. No sum picks the second copy.
    gates = tl.trans(tl.reshape(tl.permute(tl.join(gates, gates), (2, 0, 1)), (ROWS, gates.shape[1])))
    since_start = sum_gates(gates, i <= token)
    since_frozen = sum_gates(logged_gates, (i >= 0) & (j >= 0), since_start)
    since_entry = sum_gates(logged_gates, i > j)

    decayed = narrow(stacked * tl.exp2(since_start), dtype)
    cross = dot(tl.trans(narrow(logged_keys.to(tl.float32) * tl.exp2(since_entry), dtype)), decayed, cross)
    if RULE.BOUNDED:  # eight gates of at least −5 can be undone within the range of bf16
        overlap = dot(tl.trans(decayed), narrow(stacked * tl.exp2(-since_start), dtype), overlap)
    else:
        for level in tl.static_range(3):
            at_middle = narrow(stacked * tl.exp2(sum_gates(gates, towards_middle(token, i, level))), dtype)
            meet_here = ((i % DRAFTS) ^ j) >> level == 1
            overlap = tl.where(meet_here, dot(tl.trans(at_middle), at_middle, overlap), overlap)
    return stacked * tl.exp2(since_frozen), cross, overlap


@triton.jit
def towards_middle(token, gate, level: tl.constexpr):
    """Whether a gate lies between the token and the middle of its block of 2 ** (level + 1) tokens.

    Tokens whose highest differing bit is `level` meet there, so neither's decay is above 1.
    """
    return ((token ^ gate) >> level == 0) & ((gate <= token) == ((token >> level) % 2 == 1))


@triton.jit
def decay_head(products, gates, decays, RULE: tl.constexpr):
    """Apply one gate for each token to undecayed products. `decays` are those of `head_decays`."""
    recalled, cross, overlap = products
    dtype: tl.constexpr = tl.float16 if RULE.IN_BF16 else tl.float32
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    so_far = j <= i % DRAFTS
    since_start = tl.sum(tl.where(so_far, gates[None, :], 0.0), 1)[None, :]
    between = dot(so_far.to(tl.float32).to(dtype), tl.where(i > j, gates[:, None], 0.0).to(dtype))
    return (
        recalled * tl.exp2(decays[1] + since_start),
        cross * tl.exp2(decays[0][:, None] + since_start),
        overlap * tl.exp2(between),
    )


@triton.jit
def solver(overlap, norms, betas, scale, square, RULE: tl.constexpr, dot: tl.constexpr):
    """The matrix that takes each row's surprise, v − recalled, to its result.

    A key's result is its update, times its norm because the log keeps the key as it came. A query is one
    more row of the same triangular system, with a value of 0 and a beta of −1, so its result is its output.
    `norms`, `betas` and `square` give the norm, the beta and the number of each row, and of each column.
    """
    i, j = square
    depends = (j <= i % DRAFTS) & (j < i)
    lower = tl.where(depends, tl.where(i < DRAFTS, betas[0], -1.0) * norms[0] * overlap * norms[1], 0.0)
    # Between unit vectors the entries are of order 1, so fp16's three extra bits come for free.
    dtype: tl.constexpr = tl.float16 if RULE.IN_BF16 and RULE.NORMALIZE else tl.float32
    inverse = invert_unit_lower(lower, i, j, dtype, dot)
    return inverse * tl.where(j < DRAFTS, betas[1], -1.0) * tl.where(i < DRAFTS, norms[0], scale)
