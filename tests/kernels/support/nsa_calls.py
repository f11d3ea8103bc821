"""Random calls of NSA selection attention, and what it means for their results to be right."""

from itertools import accumulate
from typing import NamedTuple

import torch
from kernel_calls import DEVICE, ON_GPU, normal

import kernlane_kernels
import kernlane_refs
from kernlane import assert_matches

# A GPU gets the tuned sizes. The interpreter runs programs one by one, so it gets few.
HEADS, HEAD_SIZE, BLOCK_SIZE, TOKENS = ((8, 2), 128, 64, 601) if ON_GPU else ((4, 1), 16, 16, 41)

# Between them: every launch setting, dtype and block size, both ends of D, and a D that is no power of two.
SIZES = [
    {"size": 128, "block_size": 64, "dtype": torch.bfloat16},
    {"size": 16, "block_size": 32, "dtype": torch.float16},
    {"size": 100, "block_size": 128, "dtype": torch.float16},
    {"size": 256, "block_size": 64, "dtype": torch.bfloat16},
    {"size": 128, "block_size": 16, "dtype": torch.float32},
    {"size": 256, "block_size": 32, "dtype": torch.float32},
]


class Selection(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    block_idx: torch.Tensor
    block_size: int

    @property
    def tensors(self):
        return {name: getattr(self, name) for name in ("q", "k", "v", "block_idx")}

    @property
    def own_block(self):
        """[T,1]: the block that holds each query."""
        return torch.arange(self.q.shape[2], device=self.q.device)[:, None] // self.block_size

    def but(self, **changes):
        return self._replace(**changes)

    def with_lists(self, lists):
        """The same call with lists that broadcast to [B,Hkv,T,S]."""
        lists = torch.as_tensor(lists, device=DEVICE).to(self.block_idx)
        return self.but(block_idx=lists.expand(*self.k.shape[:2], self.q.shape[2], -1).contiguous())

    def run(self, package=kernlane_kernels, **options):
        return package.nsa_selection_forward(*self, return_lse=True, **options)

    def expected(self, **options):
        wide = self.but(q=self.q.double(), k=self.k.double(), v=self.v.double())
        return wide.run(kernlane_refs, **options)


def make_selection(
    tokens=TOKENS,
    *,
    batch=1,
    heads=HEADS,
    size=HEAD_SIZE,
    block_size=BLOCK_SIZE,
    entries=3,
    dtype=torch.bfloat16,
):
    """Each token draws its own list, with repeats, from padding, the past, its own block and the next."""
    q, k, v = (normal(batch, count, tokens, size).to(dtype) for count in (*heads, heads[1]))
    call = Selection(q, k, v, None, block_size)
    draws = torch.randint(1 << 30, (*k.shape[:3], entries), device=DEVICE)
    return call.but(block_idx=(draws % (call.own_block + 3) - 1).int())


def make_decode(queries, keys, **sizes):
    """The last queries of a longer call."""
    call = make_selection(keys, **sizes)
    last = slice(keys - queries, keys)
    return call.but(q=call.q[:, :, last].contiguous(), block_idx=call.block_idx[:, :, last].contiguous())


def make_packed(lengths, **sizes):
    """A call that packs sequences of these (queries, keys), and its offsets by name."""
    sequences = [make_decode(queries, keys, **sizes) for queries, keys in lengths]
    tensors = {name: torch.cat([s.tensors[name] for s in sequences], dim=2) for name in sequences[0].tensors}
    offsets = (offsets_tensor([0, *accumulate(side)]) for side in zip(*lengths, strict=True))
    return sequences[0].but(**tensors), dict(zip(("cu_seqlens", "cu_seqlens_k"), offsets, strict=True))


def offsets_tensor(offsets):
    return torch.tensor(offsets, dtype=torch.int32, device=DEVICE)


def assert_right(call, result=None, **options):
    """Both results match the float64 reference, and are exactly 0 and −inf in rows with no key."""
    (o, lse), (exact_o, exact_lse) = result or call.run(**options), call.expected(**options)
    assert (o.dtype, lse.dtype) == (call.q.dtype, torch.float32), f"got {o.dtype} and {lse.dtype}"
    assert_matches(o, exact_o, name="o")
    empty = exact_lse.isneginf()
    assert not o[empty].any(), "rows with no key must be zero"
    assert torch.equal(lse.isneginf(), empty), "lse must be -inf in the rows with no key, and only there"
    assert_matches(lse[~empty], exact_lse[~empty], name="lse")


def label(sizes):
    return "D{size}-block{block_size}-{dtype}".format(**sizes)
