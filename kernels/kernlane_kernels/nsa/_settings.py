"""Launch settings of the NSA kernels, tuned on an H100."""

from typing import NamedTuple

import torch

from .._common.hardware import architecture, multiprocessors


class Tile(NamedTuple):
    rows: int  # (token, head) pairs that share each key block they load
    keys: int
    warps: int
    stages: int
    registers: int | None = None


USUAL = Tile(rows=64, keys=64, warps=4, stages=5)  # half of the stages go to loading the list itself
TALL = Tile(rows=128, keys=64, warps=8, stages=3, registers=128)  # capped so that two fit on an SM
WIDE = Tile(rows=32, keys=32, warps=4, stages=2)  # for fp32, or heads above 128
WIDEST = Tile(rows=16, keys=16, warps=4, stages=1)

MOST_TILE_TOKENS = 64  # one bit each, in a block's mask
LIST_ENTRIES = 16  # of each token's list, that the merge takes in one step
MOST_PARTS = 16  # that a list is split into


def attention_tile(q: torch.Tensor, block_d: int, group: int, blocks: int, list_length: int) -> Tile:
    row_bytes = block_d * q.element_size()
    if q.dtype == torch.float32 or row_bytes > 256:
        return WIDE if row_bytes <= 512 else WIDEST
    # A taller tile halves the loads only if its tokens choose nearly every block anyway.
    tokens = TALL.rows // group
    is_dense = tokens <= MOST_TILE_TOKENS and tokens * list_length >= 4 * blocks
    fills_card = q.numel() // q.shape[3] >= 4 * TALL.rows * multiprocessors(q.device)
    return TALL if is_dense and fills_card and architecture(q.device) == 90 else USUAL


def list_parts(q: torch.Tensor, tiles: int, list_length: int) -> int:
    """How many programs share a tile's list in decoding, where the tiles alone may not fill the card."""
    return max(1, min(MOST_PARTS, list_length, 2 * multiprocessors(q.device) // tiles))


def merge_settings(tile_tokens: int) -> dict[str, int]:
    """WINDOW is how many blocks a step matches the entries against. A lone warp needs no barriers for it."""
    if tile_tokens > 32:  # a lone warp would spill
        return {"WINDOW": 128, "num_warps": 4}
    # More tokens take a narrower window, since the warp holds a flag for each pair of token and block.
    return {"WINDOW": min(128, max(32, 512 // tile_tokens)), "num_warps": 1}
