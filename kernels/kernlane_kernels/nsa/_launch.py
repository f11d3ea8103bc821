"""The launches of a checked call: merge the lists, attend, and join the parts if the lists were split."""

import math
from typing import Any, NamedTuple, Self

import torch
import triton.language as tl

from .._common.hardware import ceil_div, next_power_of_2
from .._common.runtime.replay import allocate, launch
from .._common.views import Vector, constant
from ._kernel_attention import attention_kernel
from ._kernel_join import join_parts_kernel
from ._kernel_lists import merge_lists_kernel
from ._settings import (
    HOPPER,
    LIST_ENTRIES,
    MOST_PARTS,
    attention_tile,
    heads_together,
    list_parts,
    merge_settings,
)

LEAST_SCALE = 1e-37  # acts as 0 does, but leaves a hidden score at -inf


class Call(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    block_idx: torch.Tensor
    block_size: int
    scale: float
    query_offsets: torch.Tensor | None
    key_offsets: torch.Tensor | None

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def sequences(self) -> int:
        """In each entry of the batch."""
        return 1 if self.query_offsets is None else max(1, len(self.query_offsets) - 1)


class Heads(NamedTuple):
    """[B, heads, T, D]. The token stride is a constant, so that a block's rows share one address register."""

    ptr: torch.Tensor
    batch_stride: int
    head_stride: int
    token_stride: tl.constexpr
    channel_stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        batch, head, token, channel = tensor.stride()
        return cls(tensor, batch, head, constant(token), channel)


def launch_selection(call: Call, out: torch.Tensor, lse: torch.Tensor | None) -> None:
    q, k, v = call[:3]
    batch, key_heads, queries, list_length = call.block_idx.shape
    size, block_d = q.shape[3], next_power_of_2(q.shape[3])
    tile = attention_tile(k, v, block_d)
    step_keys = min(tile.keys, call.block_size)
    programs, tiling = _merge_lists(call, tile.rows)

    parts, results = 1, (out, lse)
    if queries < k.shape[2]:
        busy_tiles = max(call.sequences, ceil_div(queries * call.group, tile.rows))
        parts = list_parts(q, batch * key_heads * busy_tiles, list_length)
    if parts > 1:
        rows = math.prod(q.shape[:3])
        results = allocate(q, (rows, parts, size), torch.float32), allocate(q, (rows, parts), torch.float32)
    kernel, keys, values = attention_kernel, Heads.of(k), Heads.of(v)
    if tile is HOPPER:
        # Gluon is experimental, so a change in it must not break the calls that do without it.
        from ._kernel_hopper import hopper_attention_kernel
        from ._tma import blocks_of

        kernel = hopper_attention_kernel
        keys, values = blocks_of(k, step_keys, block_d), blocks_of(v, step_keys, block_d)
    launch(
        kernel,
        programs * parts,
        *(Heads.of(q), keys, values, *results),
        scale=max(abs(call.scale), LEAST_SCALE),
        **tiling,
        heads_together=heads_together(k),
        parts=parts if parts > 1 else None,
        D=size,
        NEGATE=call.scale < 0,
        KEYS=step_keys,
        BLOCK_D=block_d,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    if parts > 1:
        launch(join_parts_kernel, rows, *results, out, lse, parts, size, block_d, MOST_PARTS, num_warps=1)


def _merge_lists(call: Call, rows: int) -> tuple[int, dict[str, Any]]:
    """Returns the number of tiles, and the arguments with which a kernel finds each one and its list."""
    batch, key_heads, queries, list_length = call.block_idx.shape
    group, keys = call.group, call.k.shape[2]
    tiles = ceil_div(queries * group, rows) + call.sequences - 1
    # A tile can start in the middle of one token's group, and end in another's.
    tile_tokens = ceil_div(rows + group - math.gcd(rows, group), group)
    token_bits = next_power_of_2(tile_tokens)
    capacity = min(ceil_div(keys, call.block_size), tile_tokens * list_length)
    programs = batch * key_heads * tiles
    tiling = {
        "lists_ptr": allocate(
            call.q, (programs, 1 + capacity, 2), torch.int64 if token_bits > 32 else torch.int32
        ),
        "query_offsets": _offsets(call.query_offsets),
        "key_offsets": _offsets(call.key_offsets),
        "queries": queries,
        "keys": keys,
        "sequences": call.sequences,
        "tiles": tiles,
        "capacity": capacity,
        "key_heads": key_heads,
        "GROUP": group,
        "BLOCK_SIZE": call.block_size,
        "ROWS": rows,
    }
    launch(
        merge_lists_kernel,
        programs,
        call.block_idx,
        *call.block_idx.stride(),
        list_length=list_length,
        **tiling,
        TILE_TOKENS=token_bits,
        ENTRIES=LIST_ENTRIES,
        **merge_settings(token_bits),
    )
    return programs, tiling


def _offsets(offsets: torch.Tensor | None) -> Vector | None:
    """A lone offset is read twice, as one empty sequence, whose tiles then write the rows outside it."""
    return None if offsets is None else Vector(offsets, offsets.stride(0) if len(offsets) > 1 else 0)
