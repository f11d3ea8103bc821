"""What every operator asks of a batch: which tokens and which pool slots belong to each request."""

from itertools import pairwise

import torch
from torch import Tensor


def working_dtype(activations: Tensor) -> torch.dtype:
    return torch.promote_types(activations.dtype, torch.float32)


def packed_spans(boundaries: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(boundaries.tolist())]


def dense_spans(requests: int, length: int) -> list[slice]:
    return [slice(n * length, (n + 1) * length) for n in range(requests)]


def slot_table(
    indices: Tensor | None, requests: int, pool: Tensor, null_block_id: int | None
) -> list[list[int | None]]:
    """A row of slots for each request, None where the entry is padding. 1-D indices give one column."""
    if indices is None:
        if len(pool) < requests:
            raise ValueError(f"the state has {len(pool)} rows; without indices it needs {requests}")
        return [[n] for n in range(requests)]
    table = indices if indices.ndim == 2 else indices[:, None]
    return [
        [slot if 0 <= slot < len(pool) and slot != null_block_id else None for slot in row]
        for row in table.tolist()
    ]


def parent_of(parents: Tensor | None, request: int, draft: int) -> int:
    """The earlier draft that this one follows. The root's ancestors are -1, -2 and so on."""
    if parents is None or not 0 < draft < parents.shape[1]:
        return draft - 1
    return int(parents[request, draft].clamp(0, draft - 1))


def accepted_counts(num_accepted_tokens: Tensor | None, requests: int, most: int) -> list[int]:
    return [1] * requests if num_accepted_tokens is None else num_accepted_tokens.clamp(1, most).tolist()
