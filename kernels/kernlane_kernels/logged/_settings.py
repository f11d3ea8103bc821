"""The log's fixed sizes, and the launch settings of its kernels, tuned on an H100."""

from typing import NamedTuple

import torch

from .._common.hardware import INTERPRETING, architecture, has_hopper_gluon, next_power_of_2

ENTRIES = 16  # the depth of one tensor-core product
MOST_DRAFTS = 8  # so that a step's keys and queries together make 16 rows
HOPPER_HEAD_SIZE = 128
HOPPER_REGISTERS = 168  # so that three programs share an SM, as many as there is room for fp32 states


class Tile(NamedTuple):
    """A program sweeps over the state in slices of key channels, loading `stages − 1` of them ahead."""

    keys: int
    stages: int
    folding_keys: int  # a fold also holds the slice in registers
    folding_stages: int
    registers: int | None = None


# On Hopper, registers are capped so that three programs share an SM.
USUAL = Tile(keys=64, stages=2, folding_keys=32, folding_stages=3, registers=168)
KDA_FP32_STATE = USUAL._replace(keys=32, stages=3)
WIDE = Tile(keys=16, stages=2, folding_keys=16, folding_stages=2)  # for fp32 products, or values above 128
INTERPRETED = Tile(keys=64, stages=1, folding_keys=64, folding_stages=1)  # its cost is per operation


def suits_hopper(pool: torch.Tensor, in_bf16: bool) -> bool:
    return in_bf16 and pool.shape[2] == pool.shape[3] == HOPPER_HEAD_SIZE and has_hopper_gluon(pool.device)


def sweep_tile(pool: torch.Tensor, in_bf16: bool, channel_gate: bool) -> Tile:
    if INTERPRETING:
        tile = INTERPRETED
    elif not in_bf16 or pool.shape[2] > 128:
        tile = WIDE
    else:
        tile = KDA_FP32_STATE if channel_gate and pool.dtype == torch.float32 else USUAL
    if architecture(pool.device) != 90:
        tile = tile._replace(registers=None)
    most = next_power_of_2(pool.shape[3])
    return tile._replace(keys=min(tile.keys, most), folding_keys=min(tile.folding_keys, most))
