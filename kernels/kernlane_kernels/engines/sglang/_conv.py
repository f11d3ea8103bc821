"""SGLang's convolution. Its `validate_data` checks only shapes, which are always checked here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...conv import prefill, update
from .._delta_rule import first_rows
from .._fallback import require_defaults


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: Sequence[int] | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int | None = -1,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    output_split_size: int = 0,
) -> Tensor:
    """Returns y like x; or with `output_split_size`, contiguous planes [dim / size, tokens, size]."""
    if output_split_size < 0 or (output_split_size and x.shape[0] % output_split_size):
        raise ValueError(f"output_split_size is {output_split_size}; expected 0 or a divisor of {x.shape[0]}")
    requests = query_start_loc.numel() - 1
    slots, resumes = first_rows(cache_indices, requests), first_rows(has_initial_state, requests)
    y = prefill.causal_conv1d_fn(
        x, weight, bias, conv_states, query_start_loc, slots, resumes, activation, null_block_id=pad_slot_id
    )
    return torch.unflatten(y, 0, (-1, output_split_size)).mT.contiguous() if output_split_size else y


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | bool | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int | None = -1,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """A step, or with `intermediate_conv_window` a verify step. A tree's also writes its parents."""
    require_defaults(cache_seqlens=(cache_seqlens, None))
    requests = x.shape[0]
    is_tree = retrieve_next_token is not None
    keeps_drafts = intermediate_conv_window is not None
    return update.causal_conv1d_update(
        *(x, conv_state, weight, bias, activation),
        conv_state_indices=first_rows(conv_state_indices, requests),
        num_accepted_tokens=first_rows(num_accept_tokens, requests),
        null_block_id=pad_slot_id,
        draft_windows=intermediate_conv_window,
        draft_rows=first_rows(intermediate_state_indices, requests) if keeps_drafts else None,
        draft_children=first_rows(retrieve_next_token, requests),
        draft_siblings=first_rows(retrieve_next_sibling, requests) if is_tree else None,
        draft_parents=first_rows(retrieve_parent_token, requests) if is_tree else None,
    )
