"""Launch settings of the one-launch decode step, tuned on an H100."""

from typing import NamedTuple

import torch

from .._common.delta_rule.inputs import Inputs
from .._common.hardware import INTERPRETING, architecture, multiprocessors, next_power_of_2


class Tile(NamedTuple):
    values: int  # rows of a state in registers at once; a program takes a larger head in several tiles
    warps: int
    registers: int | None = None
    runs: int = 1  # see `_device.py`


# A whole head, since a second tile's loads would only start when the first tile is done.
USUAL = Tile(values=128, warps=8, runs=4)
CROWDED = Tile(values=128, warps=8, registers=128)  # two fit on an SM, and one loads while the other sums
WHOLE_ROWS = Tile(values=128, warps=8)  # for short keys, or a bf16, strided or unaligned pool
WIDE = Tile(values=32, warps=8)  # for keys above 128
INTERPRETED = Tile(values=32, warps=1, runs=4)  # few enough values for the tests' heads to take several tiles


def step_tile(inputs: Inputs, block_k: int, pool: torch.Tensor) -> Tile:
    if INTERPRETING:
        tile = INTERPRETED
    elif block_k > 128:
        tile = WIDE
    elif block_k < 128 or not _moves_four_keys_at_once(pool):
        tile = WHOLE_ROWS
    else:
        # A loop over tiles would spill under the cap, as would Blackwell's code.
        one_tile = inputs.heads == inputs.key_heads and inputs.value_size <= CROWDED.values
        share_an_sm = inputs.requests * inputs.key_heads > multiprocessors(inputs.device)
        tile = CROWDED if share_an_sm and one_tile and architecture(inputs.device) == 90 else USUAL
    return tile._replace(values=min(tile.values, next_power_of_2(inputs.value_size)))


def _moves_four_keys_at_once(pool: torch.Tensor) -> bool:
    """Only then do runs sum in the recurrent kernel's order. Triton takes multiples of 16 as aligned."""
    *outer_strides, key_stride = pool.stride()
    aligned = all(number % 16 == 0 for number in (pool.data_ptr(), *outer_strides))
    return pool.dtype == torch.float32 and key_stride == 1 and aligned
