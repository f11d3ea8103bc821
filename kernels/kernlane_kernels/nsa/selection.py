"""Selection attention, the sparse branch of NSA."""

import math
from typing import Any

import torch

from .._common.checks import FLOATS, INDICES, check_tensor, checked_number, count_sequences
from .._common.data_checks import check_offsets, check_range
from .._common.hardware import ceil_div, launch_device
from .._common.runtime.compiling import Arguments, compilable
from .._common.runtime.replay import allocate, replayable
from ._launch import Call, launch_selection

__all__ = ["nsa_selection_forward"]

HEAD_SIZES = range(16, 257)
BLOCK_SIZES = (16, 32, 64, 128)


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
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
) -> Any:
    """Causal attention of each query over the key blocks in its list. Returns o, shaped like q.

    Args:
        q: [B, Hq, T, D].
        k, v: [B, Hkv, Tk, D], in q's dtype. If Tk is above T, the queries are the last T positions.
        block_idx: [B, Hkv, T, S]. Each list is a set; entries that are negative or in the future are ignored.
        block_size: 16, 32, 64 or 128.
        scale: of the scores; D ** -0.5 by default.
        return_lse: return (o, lse), with the fp32 log-sum-exp [B, Hq, T]. A row with no key gives 0 and -inf.
        validate_data: also reject entries past the last block, and bad offsets, which waits for the GPU.
        cu_seqlens: [N + 1] offsets of N sequences that are packed along T, with B = 1. Each sequence numbers
            its blocks from its own first key. Rows outside all sequences have no key.
        cu_seqlens_k: their offsets along Tk, if those differ. A sequence's queries are its last positions.
    """
    _check_arguments(q, k, v, block_idx, block_size)
    _check_packing(q, k, cu_seqlens, cu_seqlens_k)
    scale = q.shape[3] ** -0.5 if scale is None else checked_number("scale", scale)
    key_offsets = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    call = Call(q, k, v, block_idx, int(block_size), scale, cu_seqlens, key_offsets)
    if validate_data:
        _check_data(call)
    out = allocate(q, q.shape)
    lse = allocate(q, q.shape[:3], dtype=torch.float32) if return_lse else None
    if out.numel():
        launch_selection(call, out, lse)
    return (out, lse) if return_lse else out


def _check_arguments(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_idx: torch.Tensor, block_size: int
) -> None:
    device = launch_device("q", q)
    check_tensor("q", q, device, FLOATS, ("B", "Hq", "T", "D"))
    batch, heads, tokens, size = q.shape
    if size not in HEAD_SIZES:
        raise ValueError(f"q has head size {size}; expected {HEAD_SIZES[0]} to {HEAD_SIZES[-1]}")
    check_tensor("k", k, device, (q.dtype,), (batch, "Hkv", "Tk", size))
    key_heads, keys = k.shape[1:3]
    if not key_heads or heads % key_heads:
        raise ValueError(f"k has {key_heads} heads; expected a divisor of the {heads} heads of q")
    check_tensor("v", v, device, (q.dtype,), (batch, key_heads, keys, size))
    check_tensor("block_idx", block_idx, device, INDICES, (batch, key_heads, tokens, "S"))
    if block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size is {block_size!r}; expected one of {BLOCK_SIZES}")


def _check_packing(
    q: torch.Tensor, k: torch.Tensor, cu_seqlens: torch.Tensor | None, cu_seqlens_k: torch.Tensor | None
) -> None:
    queries, keys = q.shape[2], k.shape[2]
    if cu_seqlens is None:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens is None; expected the queries' offsets, as cu_seqlens_k is given")
        if keys < queries:
            raise ValueError(f"k has {keys} tokens; expected at least the {queries} of q")
        return
    sequences = count_sequences("cu_seqlens", cu_seqlens, q.device)
    if q.shape[0] != 1:
        raise ValueError(f"q has a batch of {q.shape[0]}; expected 1, as cu_seqlens packs the sequences")
    if cu_seqlens_k is not None:
        check_tensor("cu_seqlens_k", cu_seqlens_k, q.device, INDICES, (sequences + 1,))
    elif keys != queries:
        raise ValueError(f"k has {keys} tokens; expected the {queries} of q, or cu_seqlens_k")


def _check_data(call: Call) -> None:
    longest = call.k.shape[2]
    if call.query_offsets is not None and call.key_offsets is not None:
        check_offsets("cu_seqlens", call.query_offsets, call.q.shape[2])
        check_offsets("cu_seqlens_k", call.key_offsets, call.k.shape[2])
        lengths = call.key_offsets.diff().tolist()
        for sequence, (queries, keys) in enumerate(
            zip(call.query_offsets.diff().tolist(), lengths, strict=True)
        ):
            if keys < queries:
                raise ValueError(
                    f"cu_seqlens_k gives sequence {sequence} only {keys} keys; expected at least {queries}"
                )
        longest = max(lengths, default=0)
    check_range("block_idx", call.block_idx, -math.inf, ceil_div(longest, call.block_size) - 1)
