"""NSA selection attention: each query gathers the keys of its own blocks, and takes a softmax over them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernlane_refs._batch import packed_spans, working_dtype

# Queries go a slab at a time, so that memory does not grow with T². This bounds a slab's largest tensor.
_SLAB_ELEMENTS = 1 << 25


def nsa_selection_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_idx: Tensor,
    block_size: int,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    validate_data: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """q and the result are [B,Hq,T,D], k and v are [B,Hkv,Tk,D], and `block_idx` is [B,Hkv,T,S].

    The queries are a sequence's last positions. With B = 1, `cu_seqlens` packs several sequences along T, and
    `cu_seqlens_k`, which is the same unless given, along Tk.
    With `return_lse`, each row's log-sum-exp [B,Hq,T] comes too. A row with no key gives 0 and −inf.
    """
    scale = q.shape[3] ** -0.5 if scale is None else scale
    query_spans = [slice(None)] if cu_seqlens is None else packed_spans(cu_seqlens)
    key_spans = query_spans if cu_seqlens_k is None else packed_spans(cu_seqlens_k)
    o, lse = q.new_zeros(q.shape), q.new_full(q.shape[:3], -torch.inf, dtype=working_dtype(q))
    for queries, keys in zip(query_spans, key_spans, strict=True):
        o[:, :, queries], lse[:, :, queries] = _attend(
            q[:, :, queries], k[:, :, keys], v[:, :, keys], block_idx[:, :, queries], block_size, scale
        )
    return (o, lse) if return_lse else o


def _attend(
    q: Tensor, k: Tensor, v: Tensor, block_idx: Tensor, block_size: int, scale: float
) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, size = q.shape
    kv_heads, length, dtype = k.shape[1], k.shape[2], working_dtype(q)
    group, keys_per_query = heads // kv_heads, block_idx.shape[3] * block_size
    slab = max(1, _SLAB_ELEMENTS // max(1, batch * kv_heads * keys_per_query * max(size, group)))
    # Position Tk holds zeros and stands for every key that a query may not see.
    keys, values = (pad(x, (0, 0, 0, 1)).to(dtype) for x in (k, v))

    o, lse = q.new_zeros(q.shape), q.new_zeros(q.shape[:3], dtype=dtype)
    for start in range(0, tokens, slab):
        rows = slice(start, start + slab)
        positions = _visible_positions(
            block_idx[:, :, rows], block_size, length - tokens + start, hidden=length
        )
        hidden = (positions == length)[:, :, :, None]
        queries = torch.unflatten(q[:, :, rows], 1, (kv_heads, group)).transpose(2, 3).to(dtype)
        scores = (scale * (queries @ _gather(keys, positions).mT)).masked_fill(hidden, -torch.inf)
        weights = scores.softmax(-1).masked_fill(hidden, 0)
        o[:, :, rows] = (weights @ _gather(values, positions)).transpose(2, 3).flatten(1, 2)
        lse[:, :, rows] = scores.logsumexp(-1).transpose(2, 3).flatten(1, 2)
    return o, lse


def _visible_positions(lists: Tensor, block_size: int, first_query: int, hidden: int) -> Tensor:
    """From lists [B,Hkv,queries,S] to the positions [B,Hkv,queries,S·block_size] of their keys."""
    query = first_query + torch.arange(lists.shape[2], device=lists.device)[:, None]
    blocks = lists.long().sort().values
    repeated = blocks == pad(blocks, (1, 0), value=-1)[..., :-1]
    ignored = repeated | (blocks < 0) | (blocks > query // block_size)
    positions = blocks[..., None] * block_size + torch.arange(block_size, device=lists.device)
    return positions.masked_fill(ignored[..., None] | (positions > query[..., None]), hidden).flatten(3)


def _gather(x: Tensor, positions: Tensor) -> Tensor:
    """From x [B,Hkv,Tk+1,D] and positions [B,Hkv,queries,keys] to [B,Hkv,queries,keys,D]."""
    batch, head = (torch.arange(size, device=x.device) for size in x.shape[:2])
    return x[batch[:, None, None, None], head[:, None, None], positions]
