"""Selection attention, the sparse branch of NSA."""

import math
from typing import Any, NamedTuple, Self

import torch
import triton.language as tl

from .._common.checks import FLOATS, INDICES, check_tensor, checked_number
from .._common.data_checks import check_range
from .._common.hardware import ceil_div, launch_device, next_power_of_2
from .._common.runtime.compiling import Arguments, compilable
from .._common.runtime.replay import allocate, launch, replayable
from .._common.views import constant
from ._kernel_attention import attention_kernel
from ._kernel_lists import merge_lists_kernel
from ._settings import LIST_ENTRIES, attention_tile, merge_settings

__all__ = ["nsa_selection_forward"]

HEAD_SIZES = range(16, 257)
BLOCK_SIZES = (16, 32, 64, 128)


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


def _results(call: Arguments) -> Any:
    q = call["q"]
    out = q.new_empty(q.shape)
    return (out, q.new_empty(q.shape[:3], dtype=torch.float32)) if call["return_lse"] else out


@compilable(_results)
@replayable
def nsa_selection_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_idx: torch.Tensor,
    block_size: int,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    validate_data: bool = False,
) -> Any:
    """Causal attention of each query over the key blocks in its list. Returns o, shaped like q.

    Args:
        q: [B, Hq, T, D].
        k, v: [B, Hkv, T, D], in q's dtype.
        block_idx: [B, Hkv, T, S]. Each list is a set; entries that are negative or in the future are ignored.
        block_size: 16, 32, 64 or 128.
        scale: of the scores; D ** -0.5 by default.
        return_lse: return (o, lse), with the fp32 log-sum-exp [B, Hq, T]. A row with no key gives 0 and -inf.
        validate_data: also reject entries past the last block, which waits for the GPU.
    """
    _check_arguments(q, k, v, block_idx, block_size)
    scale = q.shape[3] ** -0.5 if scale is None else checked_number("scale", scale)
    if validate_data:
        check_range("block_idx", block_idx, -math.inf, ceil_div(q.shape[2], block_size) - 1)
    out = allocate(q, q.shape)
    lse = allocate(q, q.shape[:3], dtype=torch.float32) if return_lse else None
    if out.numel():
        _launch(q, k, v, block_idx, int(block_size), scale, out, lse)
    return (out, lse) if return_lse else out


def _check_arguments(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_idx: torch.Tensor, block_size: int
) -> None:
    device = launch_device("q", q)
    check_tensor("q", q, device, FLOATS, ("B", "Hq", "T", "D"))
    batch, heads, tokens, size = q.shape
    if size not in HEAD_SIZES:
        raise ValueError(f"q has head size {size}; expected {HEAD_SIZES[0]} to {HEAD_SIZES[-1]}")
    check_tensor("k", k, device, (q.dtype,), (batch, "Hkv", tokens, size))
    key_heads = k.shape[1]
    if not key_heads or heads % key_heads:
        raise ValueError(f"k has {key_heads} heads; expected a divisor of the {heads} heads of q")
    check_tensor("v", v, device, (q.dtype,), (batch, key_heads, tokens, size))
    check_tensor("block_idx", block_idx, device, INDICES, (batch, key_heads, tokens, "S"))
    if block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size is {block_size!r}; expected one of {BLOCK_SIZES}")


def _launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_idx: torch.Tensor,
    block_size: int,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    batch, key_heads, tokens, list_length = block_idx.shape
    group, size = q.shape[1] // key_heads, q.shape[3]
    block_d, blocks = next_power_of_2(size), ceil_div(tokens, block_size)
    tile = attention_tile(q, block_d, group, blocks, list_length)
    tiles = ceil_div(tokens * group, tile.rows)
    # A tile can start in the middle of one token's group, and end in another's.
    tile_tokens = ceil_div(tile.rows + group - math.gcd(tile.rows, group), group)
    token_bits = next_power_of_2(tile_tokens)
    capacity = min(blocks, tile_tokens * list_length)
    programs = batch * key_heads * tiles
    lists = allocate(q, (programs, 1 + capacity, 2), dtype=torch.int64)
    tiling = {
        "lists_ptr": lists,
        "tokens": tokens,
        "tiles": tiles,
        "capacity": capacity,
        "key_heads": key_heads,
        "GROUP": group,
        "BLOCK_SIZE": block_size,
        "ROWS": tile.rows,
    }
    launch(
        merge_lists_kernel,
        programs,
        block_idx,
        *block_idx.stride(),
        list_length=list_length,
        **tiling,
        TILE_TOKENS=token_bits,
        ENTRIES=LIST_ENTRIES,
        **merge_settings(token_bits),
    )
    launch(
        attention_kernel,
        programs,
        *map(Heads.of, (q, k, v)),
        out_ptr=out,
        lse_ptr=lse,
        scale=abs(scale),
        **tiling,
        D=size,
        NEGATE=scale < 0,
        KEYS=min(tile.keys, block_size),
        BLOCK_D=block_d,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
