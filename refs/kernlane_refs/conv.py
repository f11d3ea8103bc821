"""Depthwise causal convolution over a pool of recent inputs."""

import torch
from torch import Tensor

from kernlane_refs._batch import (
    accepted_counts,
    dense_spans,
    packed_spans,
    parent_of,
    slot_table,
    working_dtype,
)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    *,
    null_block_id: int | None = None,
    validate_data: bool = False,
    out: Tensor | None = None,
    newest_last: bool = False,
    draft_windows: Tensor | None = None,
    draft_rows: Tensor | None = None,
    draft_children: Tensor | None = None,
    draft_siblings: Tensor | None = None,
    draft_parents: Tensor | None = None,
) -> Tensor:
    """Decode. x is [N,dim], [N,dim,L], or [tokens,dim] with `query_start_loc`; the result has x's shape.

    `conv_state` [slots,dim,columns] is updated in place. With `num_accepted_tokens` it keeps every new
    token, so that the next call can resume after any of them. `draft_windows` takes the state that would
    follow each token instead, and in a tree a token follows its parent.
    """
    tokens = x.transpose(1, 2).flatten(0, 1) if x.ndim == 3 else x
    length = x.shape[2] if x.ndim == 3 else 1
    spans = dense_spans(len(x), length) if query_start_loc is None else packed_spans(query_start_loc)
    past, columns = weight.shape[1] - 1, conv_state.shape[2]
    slots = slot_table(conv_state_indices, len(spans), conv_state, null_block_id)
    accepted = accepted_counts(num_accepted_tokens, len(spans), most=columns - past + 1)
    remembered = past + 1 if newest_last else past
    rows = None if draft_windows is None else slot_table(draft_rows, len(spans), draft_windows, None)

    y = torch.zeros_like(tokens)
    for request, (span, (slot,), a) in enumerate(zip(spans, slots, accepted, strict=True)):
        if slot is None:
            continue
        if draft_children is not None and draft_siblings is not None and draft_parents is not None:
            parents = _parents(draft_children[request].tolist(), draft_siblings[request].tolist())
            draft_parents[request] = draft_parents.new_tensor(parents)
        if span.start == span.stop:
            continue
        extended = _extend(conv_state[slot, :, a - 1 : a - 1 + remembered], tokens[span].T)
        lines = [_line(draft_parents, request, draft, past) for draft in range(span.stop - span.start)]
        windows = extended[:, remembered + torch.tensor(lines, device=x.device)]  # [dim,L,W]
        y[span] = _convolve(windows, weight, bias, activation).T
        if draft_windows is not None and rows and (row := rows[request][0]) is not None:
            fitting = windows[:, : draft_windows.shape[1], 1:].transpose(0, 1)
            draft_windows[row, : len(fitting)] = fitting
        kept = extended[:, -remembered:] if num_accepted_tokens is None else extended[:, 1 : 1 + columns]
        conv_state[slot, :, : kept.shape[1]] = kept
    y = y.reshape(len(x), length, len(weight)).transpose(1, 2) if x.ndim == 3 else y
    return y if out is None else out.copy_(y)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    *,
    null_block_id: int | None = None,
    validate_data: bool = False,
    newest_last: bool = False,
) -> Tensor:
    """Prefill. x and the result are [dim,tokens]; `conv_states` [slots,dim,columns] is updated in place."""
    spans = packed_spans(query_start_loc)
    width = weight.shape[1]
    past = width if newest_last else width - 1
    slots = slot_table(cache_indices, len(spans), conv_states, null_block_id)
    resumes = [False] * len(spans) if has_initial_state is None else has_initial_state.tolist()

    y = torch.zeros_like(x)
    for span, (slot,), resume in zip(spans, slots, resumes, strict=True):
        if slot is None:
            continue
        history = conv_states[slot, :, :past]
        extended = _extend(history if resume else torch.zeros_like(history), x[:, span])
        if span.start < span.stop:
            windows = extended[:, past + 1 - width :].unfold(1, width, 1)
            y[:, span] = _convolve(windows, weight, bias, activation)
        history.copy_(extended[:, -past:])
    return y


def _parents(children: list[int], siblings: list[int]) -> list[int]:
    """From each draft's first child and next sibling. The root gets 0."""
    parents = [0] * len(children)
    for draft, (child, sibling) in enumerate(zip(children, siblings, strict=True)):
        if draft < child < len(parents):
            parents[child] = draft
        if draft < sibling < len(parents):
            parents[sibling] = parents[draft]
    return parents


def _line(parents: Tensor | None, request: int, draft: int, ancestors: int) -> list[int]:
    """The places of a draft's nearest ancestors and of itself, oldest first."""
    line = [draft]
    for _ in range(ancestors):
        line.insert(0, parent_of(parents, request, line[0]))
    return line


def _extend(history: Tensor, x: Tensor) -> Tensor:
    return torch.cat([history.to(working_dtype(x)), x.to(working_dtype(x))], dim=1)


def _convolve(windows: Tensor, weight: Tensor, bias: Tensor | None, activation: bool | str | None) -> Tensor:
    """y_t = act(bias + Σ_j w_j e_tj), from windows e of [dim, L, W] to y of [dim, L]."""
    if activation not in (None, False, True, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}; it must be None, a bool, 'silu' or 'swish'")
    y = windows.new_zeros(windows.shape[:2])
    if bias is not None:
        y += bias.to(y.dtype)[:, None]
    for tap in range(weight.shape[1]):
        y += weight[:, tap, None].to(y.dtype) * windows[:, :, tap]
    return torch.nn.functional.silu(y) if activation else y
