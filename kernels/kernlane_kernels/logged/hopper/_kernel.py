"""A logged step, with the maths of `logged/_device_step.py`, but with tokens down and channels across.

Each of the four warps works alone on its quarter while the state arrives. They meet only to add up their
products and to read the state, where Triton's own layouts would make them meet at every product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common._device import narrow, sigmoid
from ..._common._device_gluon import LEFT, SUMS, WARPS, axes, overlap, product, relabel
from ..._common.delta_rule._device import inverse_norm
from .._device_log import ENTRIES, count_kept, find_log, load_part, move_cursor, store_entries
from .._device_step import (
    DRAFTS,
    ROWS,
    activate,
    find_step,
    has_token,
    load_column,
    load_rows,
    load_stacked,
    solver,
    store_output,
    towards_middle,
    zero_unused_output,
)
from ._device_state import fold, recall, start_fetch
from ._device_tiles import MEMORY, SIZE, dot, memory_tile, publish, quarter_of, shuffled, sum_gates

LANES = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS.value], [0]))


@gluon.jit(do_not_specialize=["requests", "tokens"])
def hopper_step_kernel(
    q,
    k,
    v,
    g,
    beta,
    out,
    a_log,
    gate_bias,
    lower_bound,
    pool,
    log_keys,
    log_updates,
    log_gates,
    cursors,
    table,
    accepted,
    offsets,
    scale,
    requests,
    tokens,
    SIZES: gl.constexpr,
    RULE: gl.constexpr,
    ALIGNED: gl.constexpr,
):
    request, head, slot, real, span = find_step(table, offsets, tokens, SIZES)
    batch, start, end = span
    if real & (end > start):
        length = (end - start).to(gl.int32)
        step, owner, tile = (batch, start, length), (slot, head), memory_tile()
        _, i, j = axes(ROWS, ROWS, SUMS)
        entries, cursor_ptr = find_log(log_keys, log_updates, log_gates, cursors, slot, head, SIZES)
        kept = count_kept(cursor_ptr, accepted, request)
        stacked = load_stacked(q, k, step, head, tile, SIZES)
        value = load_rows(v, step, head, tile, SIZE)
        betas = load_column(beta, step, head, i), load_column(beta, step, head, j)
        if SIZES.GATES == 1:
            gate_tile, gates = (i, i * 0), load_column(g, step, head, i)
        else:
            gate_tile, gates = tile, load_rows(g, step, head, tile, SIZE).to(gl.float32)
        state = start_fetch(pool, owner, ALIGNED)

        folds = kept + length > ENTRIES
        place = gl.where(folds, 0, kept)
        # After the branch, the assembler would put off each of these loads until it is needed.
        logged_keys = shuffled(load_part(entries[0], 0, place, tile, SIZE), SUMS)
        updates = shuffled(load_part(entries[1], 0, place, tile, SIZE), SUMS)
        logged_gates = load_part(entries[2], 0, place, gate_tile, SIZES.GATES)
        if folds:
            fold(state, pool, owner, entries, kept, SIZES)

        inside = has_token(step, gate_tile, SIZES.GATES)
        gates = activate(gates, a_log, gate_bias, lower_bound, head, gate_tile[1], inside, RULE)
        rows, logged_keys = shuffled(stacked, SUMS).to(gl.float32), logged_keys.to(gl.float32)
        if SIZES.GATES == 1:
            on_state, frozen, cross, squares = _decay_head(rows, gates, logged_keys, logged_gates)
        else:
            on_state, cross, squares = _decay_channels(
                rows, shuffled(gates, SUMS), logged_keys, shuffled(logged_gates, SUMS), RULE
            )
            frozen = 1.0

        norms = 1.0, 1.0
        if RULE.NORMALIZE:
            lengths = gl.where(i == j, squares, 0.0)
            norms = inverse_norm(gl.sum(lengths, 2)[:, :, None]), inverse_norm(gl.sum(lengths, 1)[:, None, :])
        if RULE.RAW_BETA:
            betas = sigmoid(betas[0]), sigmoid(betas[1])
        solve = solver(squares, norms, betas, scale, (i, j), RULE, dot)
        recalled = product(narrow(cross, gl.bfloat16), updates, recall(state, on_state) * frozen)
        # An update lasts as long as the state does, so it is found at the state's precision.
        surprise = narrow(shuffled(value, SUMS).to(gl.float32) - recalled * norms[0], state.dtype)
        results = shuffled(dot(narrow(solve, state.dtype), surprise), MEMORY)

        move_cursor(cursor_ptr, place, length)
        store_entries(entries[0], place, length, tile, stacked, SIZE, SIZES.PARTS)
        store_entries(entries[1], place, length, tile, results, SIZE, SIZES.PARTS)
        store_entries(entries[2], place, length, gate_tile, gates, SIZES.GATES, SIZES.PARTS)
        store_output(out, step, head, tile, results, SIZE)

    zero_unused_output(
        out, request, head, real, span, gl.arange(0, SIZE, LANES), offsets, requests, tokens, SIZE
    )


@gluon.jit
def _products(a, b):
    zeros = gl.zeros([WARPS, ROWS, ROWS], gl.float32, SUMS)
    return overlap(relabel(narrow(a, gl.bfloat16), LEFT), relabel(narrow(b, gl.bfloat16), LEFT), zeros)


@gluon.jit
def _over_all_warps(cross, squares):
    """Each warp has summed over its own channels."""
    shares = publish(cross), publish(squares)
    cross, squares = quarter_of(shares[0], 0, SUMS), quarter_of(shares[1], 0, SUMS)
    for warp in gl.static_range(1, WARPS):
        cross += quarter_of(shares[0], warp, SUMS)
        squares += quarter_of(shares[1], warp, SUMS)
    return cross, squares


@gluon.jit
def _decay_head(rows, gates, logged_keys, logged_gates):
    """With one gate for each token, the decays come out of the sums."""
    _, i, j = axes(ROWS, ROWS, SUMS)
    cross, squares = _over_all_warps(_products(rows, logged_keys), _products(rows, rows))
    gates = gates.broadcast_to(cross.shape).to(gl.float16)
    logged_gates = logged_gates.broadcast_to(cross.shape)
    so_far, every = j <= i % DRAFTS, j >= 0
    since_start = sum_gates(so_far, gates)
    since_entry = sum_gates(every, gl.where(i > j, logged_gates, gl.zeros_like(logged_gates)), since_start)
    since_frozen = gl.max(sum_gates(every, logged_gates, since_start), 2)[:, :, None]
    between = sum_gates(so_far, gl.where(i > j, gates, gl.zeros_like(gates)))
    return rows, gl.exp2(since_frozen), cross * gl.exp2(since_entry), squares * gl.exp2(between)


@gluon.jit
def _decay_channels(rows, gates, logged_keys, logged_gates, RULE: gl.constexpr):
    """The rows decayed back to when the state was frozen, and their decayed products."""
    _, i, j = axes(ROWS, ROWS, SUMS)
    token, gates = i % DRAFTS, gates.to(gl.float16)
    since_start = sum_gates(j <= token, gates)
    since_frozen = sum_gates(j >= 0, logged_gates, since_start)
    decayed = rows * gl.exp2(since_start)
    cross = _products(decayed, logged_keys * gl.exp2(sum_gates(j > i, logged_gates)))
    squares = _products(rows, rows)  # right where a row meets its own token
    if RULE.BOUNDED:
        squares = gl.where(j < token, _products(decayed, rows * gl.exp2(since_start * -1.0)), squares)
    else:
        for level in gl.static_range(3):
            at_middle = rows * gl.exp2(sum_gates(towards_middle(token, j, level), gates))
            squares = gl.where((token ^ j) >> level == 1, _products(at_middle, at_middle), squares)
    cross, squares = _over_all_warps(cross, squares)
    return rows * gl.exp2(since_frozen), cross, squares
