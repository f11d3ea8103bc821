"""A tile of state whose rows each lie in few lanes of a warp, so that a row's sum takes few shuffles.

Triton spreads a row of 128 keys over a whole warp. Cut into four runs of 32 keys, which are loaded and stored
one below the other, a row takes 8 lanes rather than 32. Stacking and unstacking only rename registers.
"""

import triton
import triton.language as tl

from .._common._device import INTERPRETING
from .._common.delta_rule._device import state_ptr


@triton.jit
def stacked_runs(first_value, SIZES: tl.constexpr, RUNS: tl.constexpr):
    """The value and the first key of each stacked row, the keys along it, and which of them exist."""
    RUN_KEYS: tl.constexpr = SIZES.BLOCK_K // RUNS
    rows, along = tl.arange(0, RUNS * SIZES.BLOCK_V).to(tl.int64), tl.arange(0, RUN_KEYS).to(tl.int64)
    values, first_key = first_value + rows % SIZES.BLOCK_V, (rows // SIZES.BLOCK_V * RUN_KEYS)[:, None]
    # The second terms let the compiler drop the mask.
    in_values = (values < SIZES.V) | (SIZES.V % SIZES.BLOCK_V == 0)
    in_keys = (first_key + along < SIZES.K) | (SIZES.K == SIZES.BLOCK_K)
    return (values, first_key, along), in_values[:, None] & in_keys


@triton.jit
def stacked_ptr(pool, slot, head, runs):
    values, first_key, along = runs
    return state_ptr(pool, slot, head, values, along) + first_key * pool.key_stride


@triton.jit
def unstack(stacked, RUNS: tl.constexpr):
    runs = tl.reshape(stacked, (RUNS, stacked.shape[0] // RUNS, stacked.shape[1]))
    return tl.reshape(tl.permute(runs, (1, 0, 2)), (stacked.shape[0] // RUNS, stacked.shape[1] * RUNS))


@triton.jit
def stack(state, RUNS: tl.constexpr):
    runs = tl.reshape(state, (state.shape[0], RUNS, state.shape[1] // RUNS))
    return tl.reshape(tl.permute(runs, (1, 0, 2)), (state.shape[0] * RUNS, state.shape[1] // RUNS))


@triton.jit
def row_sums(terms, RUNS: tl.constexpr):
    """In the order that a whole warp takes in the recurrent kernel: four neighbours, then by halves."""
    if RUNS > 1 and not INTERPRETING:
        terms = tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // 4, 4)), 2)
        for _ in tl.static_range(RUNS.bit_length() - 1):
            terms = tl.sum(tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2)), 1)
    return tl.sum(terms, 1)
