"""Launch settings of the NSA kernels, tuned on an H100."""

import math
from typing import NamedTuple

import torch

from .._common.hardware import has_hopper_gluon, multiprocessors, next_power_of_2


class Tile(NamedTuple):
    rows: int  # (token, head) pairs that share each key block they load
    keys: int
    warps: int
    stages: int
    registers: int | None = None


USUAL = Tile(rows=64, keys=64, warps=4, stages=5)  # half of the stages go to loading the list itself
HOPPER = Tile(rows=64, keys=64, warps=4, stages=1, registers=168)  # capped so that three fit on an SM
WIDE = Tile(rows=32, keys=32, warps=4, stages=2)  # for fp32, or heads above 128
WIDEST = Tile(rows=16, keys=16, warps=4, stages=1)

LIST_ENTRIES = 16  # of each token's list, that the merge takes in one step
MOST_PARTS = 16  # that a list is split into
CACHED_BYTES = 16 << 20  # of keys and values, that stay in L2 while every SM reads them


def attention_tile(k: torch.Tensor, v: torch.Tensor, block_d: int) -> Tile:
    row_bytes = block_d * k.element_size()
    if k.dtype == torch.float32 or row_bytes > 256:
        return WIDE if row_bytes <= 512 else WIDEST
    return HOPPER if has_hopper_gluon(k.device) and _suits_tma(k) and _suits_tma(v) else USUAL


def _suits_tma(tensor: torch.Tensor) -> bool:
    *strides, channel_stride = tensor.stride()
    is_aligned = tensor.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in strides)
    return is_aligned and channel_stride == 1 and 0 < tensor.shape[2] < 2**30


def heads_together(k: torch.Tensor) -> int:
    """How many key heads take turns in the grid. More share out the long lists better, but must fit in L2."""
    head_bytes = 2 * k.shape[2] * k.shape[3] * k.element_size()
    return math.gcd(k.shape[0] * k.shape[1], next_power_of_2(CACHED_BYTES // max(1, head_bytes)))


def list_parts(q: torch.Tensor, tiles: int, list_length: int) -> int:
    """How many programs share a tile's list in decoding, where the tiles alone may not fill the card."""
    return max(1, min(MOST_PARTS, list_length, 2 * multiprocessors(q.device) // tiles))


def merge_settings(tile_tokens: int) -> dict[str, int]:
    """WINDOW is how many blocks a step matches the entries against. A lone warp would spill on 64 tokens."""
    return {"WINDOW": 128, "num_warps": 4 if tile_tokens > 32 else 1}
