"""vLLM's convolution.

Its `validate_data` checks only shapes, and its layers set it while they capture graphs. Ours would wait for
the GPU, so it is not passed on. Shapes are always checked.
"""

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
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = 0,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    require_defaults(pad_slot_id=(pad_slot_id, -1))
    requests = query_start_loc.numel() - 1
    slots, resumes = _slots(cache_indices, requests), first_rows(has_initial_state, requests)
    return prefill.causal_conv1d_fn(
        x, weight, bias, conv_states, query_start_loc, slots, resumes, activation, null_block_id=null_block_id
    )


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | bool | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """The output goes to `out`. Without one it overwrites x, if x has the dtype of the state.

    `enable_pdl` only lets vLLM's kernel start before the previous one has ended.
    """
    requests = x.shape[0]
    if query_start_loc is not None:
        if conv_state_indices is not None:
            query_start_loc = query_start_loc[: conv_state_indices.shape[0] + 1]
        requests = query_start_loc.numel() - 1
    if out is None and x.dtype == conv_state.dtype:
        out = x
    y = update.causal_conv1d_update(
        *(x, conv_state, weight, bias, activation),
        conv_state_indices=_slots(conv_state_indices, requests),
        num_accepted_tokens=first_rows(num_accepted_tokens, requests),
        query_start_loc=query_start_loc,
        max_query_len=max_query_len,
        null_block_id=null_block_id,
        out=x.view_as(x) if out is x else out,  # a call that gets one object twice is never replayed
    )
    return y if out is None else out


def _slots(indices: Tensor | None, requests: int) -> Tensor | None:
    """Some layers pass the whole slot table, of which the convolution uses the first column."""
    return first_rows(indices[:, 0] if indices is not None and indices.ndim == 2 else indices, requests)
