"""Rows for NSA selection attention: 4 key heads, and 16 blocks of 64 keys for each query."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import kernlane_kernels
import kernlane_refs
from kernlane import assert_matches

from . import peers
from .case import DEVICE, HEAD_SIZE, Case, Row, normal, size_of

KEY_HEADS, BLOCK_SIZE, LIST_LENGTH = 4, 64, 16
RECENT_BLOCKS, NEIGHBOURS = 8, 32


def random_lists(tokens: int) -> torch.Tensor:
    """Any wholly past blocks: neighbouring queries share little, which is the hard case."""
    scores = torch.rand(KEY_HEADS, tokens, tokens // BLOCK_SIZE, device=DEVICE)
    return _best_blocks(scores.masked_fill_(_blocks_back(tokens) <= 0, -1))


def clustered_lists(tokens: int) -> torch.Tensor:
    """The first block, the most recent ones, and random others that neighbouring queries share."""
    scores = torch.rand(KEY_HEADS, tokens // NEIGHBOURS, tokens // BLOCK_SIZE, device=DEVICE)
    scores, back = scores.repeat_interleave(NEIGHBOURS, dim=1), _blocks_back(tokens)
    scores[..., 0] = 1
    return _best_blocks(scores.masked_fill_(back < RECENT_BLOCKS, 1).masked_fill_(back < 0, -1))


def _blocks_back(tokens: int) -> torch.Tensor:
    """[tokens, blocks]: how far each block lies before the query's own."""
    own = torch.arange(tokens, device=DEVICE) // BLOCK_SIZE
    return own[:, None] - torch.arange(tokens // BLOCK_SIZE, device=DEVICE)


def _best_blocks(scores: torch.Tensor) -> torch.Tensor:
    best, blocks = scores.topk(LIST_LENGTH)
    return blocks.masked_fill(best < 0, -1).int()[None]


def selection(heads: int, tokens: int, make_lists: Callable[[int], torch.Tensor]) -> Case:
    q = normal(1, heads, tokens, HEAD_SIZE)
    k, v = normal(2, 1, KEY_HEADS, tokens, HEAD_SIZE)
    lists = make_lists(tokens)
    dense = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    others = peers.nsa(q, k, v, lists, BLOCK_SIZE)
    return _case(q, k, v, lists, size_of(k, v), {"dense causal SDPA": dense, **others})


def decoding(heads: int, requests: int, keys: int) -> Case:
    """One query for each request, which lists its own block and random others."""
    q = normal(requests, heads, 1, HEAD_SIZE)
    k, v = normal(2, requests, KEY_HEADS, keys, HEAD_SIZE)
    scores = torch.rand(requests, KEY_HEADS, 1, keys // BLOCK_SIZE, device=DEVICE)
    scores[..., -1] = 1
    lists = scores.topk(LIST_LENGTH).indices.int()
    return _case(q, k, v, lists, size_of(k, v) * LIST_LENGTH * BLOCK_SIZE // keys, {})


def _case(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lists: torch.Tensor,
    chosen_bytes: int,
    other_peers: dict[str, Callable[[], object]],
) -> Case:
    token_major = [tensor.transpose(1, 2).contiguous() for tensor in (q, k, v, lists)]
    ours = partial(kernlane_kernels.nsa_selection_forward, q, k, v, lists, BLOCK_SIZE)

    def fla() -> object:
        # Its public call refuses groups under 16; its launcher does not.
        from fla.ops.nsa.parallel import parallel_nsa_fwd

        return parallel_nsa_fwd(*token_major, LIST_LENGTH, BLOCK_SIZE, HEAD_SIZE**-0.5)

    def check() -> None:
        expected, _ = kernlane_refs.nsa_selection_forward(q, k, v, lists, BLOCK_SIZE, return_lse=True)
        assert_matches(ours(), expected)

    flops = int((lists >= 0).sum()) * BLOCK_SIZE * (q.shape[1] // KEY_HEADS) * HEAD_SIZE * 4
    return Case(ours, {"FLA": fla, **other_peers}, check, chosen_bytes + size_of(q, lists, q), flops)


SHAPES = [(16, 1024), (16, 8192), (64, 8192), (64, 32_768)]
ROWS = [
    Row(f"NSA {kind}, {heads}/{KEY_HEADS} heads, T {tokens:,}", partial(selection, heads, tokens, make_lists))
    for kind, make_lists, shapes in (
        ("random", random_lists, sorted([*SHAPES, (16, 32_768)])),
        ("clustered", clustered_lists, SHAPES),
    )
    for heads, tokens in shapes
]
ROWS += [
    Row(f"NSA decode, 64/{KEY_HEADS} heads, {requests} × 8,192 keys", partial(decoding, 64, requests, 8192))
    for requests in (1, 8, 64)
]
