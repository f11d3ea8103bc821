"""The delta rule on a batch whose states live in a pool [slots,HV,K,V], which is updated in place."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from kernlane_refs._batch import accepted_counts, parent_of, slot_table
from kernlane_refs.delta_rule._inputs import Tokens
from kernlane_refs.delta_rule._maths import chunk_step, step

_CHUNK = 32  # The pairwise decays take CHUNK² · K values a head.
_GRID = 64  # Tokens between the points where a state can be saved.


@dataclass(frozen=True)
class Checkpoints:
    """Where a prefill saves states from inside its sequences."""

    state: Tensor | None
    offsets: Tensor | None
    chunks: Tensor | None
    chunk_states: Tensor | None
    v_first: bool

    def save(self, state: Tensor, request: int, position: int, earlier_chunks: int) -> None:
        """`state` is [HV,K,V], after `position` tokens of the request, which has more."""
        chunk, past_the_grid = divmod(position, _GRID)
        if past_the_grid:
            return
        state = state.mT if self.v_first else state
        by_offset = self.offsets is not None and 0 < position == int(self.offsets[request])
        by_chunk = self.chunks is not None and chunk == int(self.chunks[request])
        if self.state is not None and (by_offset or by_chunk):
            self.state[request] = state
        if self.chunk_states is not None and earlier_chunks + chunk < len(self.chunk_states):
            self.chunk_states[earlier_chunks + chunk] = state


def decode(
    tokens: Tokens,
    spans: list[slice],
    pool: Tensor,
    indices: Tensor | None,
    num_accepted_tokens: Tensor | None,
    null_block_id: int | None,
    every_state: Tensor | None = None,
) -> Tensor:
    """Token by token. Given `every_state` [tokens,HV,K,V], states go there and the pool is only read."""
    if indices is None and num_accepted_tokens is not None:
        raise ValueError("num_accepted_tokens is given without ssm_state_indices; it selects among them")
    columns = indices.shape[1] if indices is not None and indices.ndim == 2 else None
    table = slot_table(indices, len(spans), pool, null_block_id)
    accepted = accepted_counts(num_accepted_tokens, len(spans), most=columns or 1)

    o = torch.zeros_like(tokens.v)
    for span, slots, a in zip(spans, table, accepted, strict=True):
        if (start_slot := slots[a - 1]) is None:
            continue
        state = pool[start_slot].to(o.dtype)
        for column, t in enumerate(range(span.start, span.stop)):
            o[:, t : t + 1], state = step(tokens[t : t + 1], state)
            if columns:
                # Go on from what a slot can hold, as one-token decoding would have to.
                state = state.to(pool.dtype).to(o.dtype)
            if every_state is not None:
                every_state[t] = state
            elif not columns:
                pool[start_slot] = state
            elif column < columns and slots[column] is not None:
                pool[slots[column]] = state
    return o


def verify(
    tokens: Tokens,
    spans: list[slice],
    pool: Tensor,
    indices: Tensor | None,
    null_block_id: int | None,
    draft_states: Tensor,
    draft_rows: Tensor | None,
    parents: Tensor | None,
) -> Tensor:
    """Token by token, into `draft_states` [rows,drafts,HV,K,V]. The pool is only read."""
    slots = slot_table(indices, len(spans), pool, null_block_id)
    rows = slot_table(draft_rows, len(spans), draft_states, None)

    o = torch.zeros_like(tokens.v)
    for request, (span, (slot,), (row,)) in enumerate(zip(spans, slots, rows, strict=True)):
        if slot is None:
            continue
        state = pool[slot]
        stored = draft_states.new_empty(0) if row is None else draft_states[row]
        for draft, t in enumerate(range(span.start, span.stop)):
            if 0 <= (parent := parent_of(parents, request, draft)) < len(stored):
                state = stored[parent]
            o[:, t : t + 1], state = step(tokens[t : t + 1], state.to(o.dtype))
            state = state.to(draft_states.dtype)
            if draft < len(stored):
                stored[draft] = state
    return o


def prefill(
    tokens: Tokens,
    spans: list[slice],
    pool: Tensor,
    indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_block_id: int | None = None,
    checkpoints: Checkpoints | None = None,
) -> Tensor:
    """A chunk at a time."""
    table = slot_table(indices, len(spans), pool, null_block_id)
    resumes = [True] * len(spans) if has_initial_state is None else has_initial_state.tolist()

    o = torch.zeros_like(tokens.v)
    first_chunks = [0, *accumulate(math.ceil((span.stop - span.start) / _GRID) for span in spans)]
    for request, (span, (slot,), resume) in enumerate(zip(spans, table, resumes, strict=True)):
        if slot is None:
            continue
        state = pool[slot].to(o.dtype) if resume else tokens.zero_states(1)[0]
        for start in range(span.start, span.stop, _CHUNK):
            if checkpoints:
                checkpoints.save(state, request, start - span.start, first_chunks[request])
            chunk = slice(start, min(start + _CHUNK, span.stop))
            o[:, chunk], state = chunk_step(tokens[chunk], state)
        pool[slot] = state
    return o


def open_pool(
    tokens: Tokens, requests: int, state: Tensor | None, indices: Tensor | None, *, v_first: bool, copy: bool
) -> tuple[Tensor, Tensor]:
    """The states to update, in the caller's layout, and a [slots,HV,K,V] view of them.

    They are zeros if the caller has none, and with `copy` a widened copy of the caller's.
    """
    if state is None:
        if indices is not None:
            raise ValueError("initial_state is None; with slot indices it must be a pool")
        zeros = tokens.zero_states(requests)
        state = zeros.mT.contiguous() if v_first else zeros
    elif copy:
        state = state[:requests].to(tokens.v.dtype, copy=True)
    return state, state.mT if v_first else state
