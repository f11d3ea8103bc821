"""The convolution over packed prompts."""

import torch

from .._common.checks import FLAGS, FLOATS, check_tensor, count_sequences
from .._common.conv.arguments import check_filter, check_indices, checked_pool, kept_columns, uses_silu
from .._common.data_checks import check_offsets, check_slots
from .._common.hardware import ceil_div, launch_device
from .._common.runtime.compiling import compilable
from .._common.runtime.replay import allocate, launch, replayable
from .._common.views import Matrix, SlotTable, Vector
from . import _settings
from ._kernel_prefill import conv_prefill_kernel

__all__ = ["causal_conv1d_fn"]


@compilable(lambda call: torch.empty_like(call["x"]), writes=("conv_states",))
@replayable
def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor,
    query_start_loc: torch.Tensor,
    cache_indices: torch.Tensor | None = None,
    has_initial_state: torch.Tensor | None = None,
    activation: str | bool | None = "silu",
    *,
    null_block_id: int | None = None,
    validate_data: bool = False,
    newest_last: bool = False,
) -> torch.Tensor:
    """Filter N packed sequences and leave the last W - 1 inputs of each in its slot. Returns y, like x.

    Args:
        x: [dim, tokens]; fastest as the transposed view of [tokens, dim].
        weight: [dim, W], the last tap on the current token.
        bias: [dim] or None.
        conv_states: [slots, dim, columns], raw inputs, oldest first. Updated in place.
        query_start_loc: [N + 1] offsets of the sequences.
        cache_indices: [N] slots. Without them, sequence n uses slot n.
        has_initial_state: [N], true where the slot holds the inputs before x. None is false for all.
        activation: None, or "silu", "swish" or True for SiLU.
        null_block_id: a slot number that marks padding, as negative ones do.
        validate_data: also check the contents of the index tensors, which waits for the GPU.
        newest_last: a slot has W columns, and holds the last W inputs.
    """
    device = launch_device("x", x)
    check_tensor("x", x, device, FLOATS, ("dim", "tokens"))
    dim, tokens = x.shape
    check_filter(weight, bias, dim, device)
    silu = uses_silu(activation)
    pool = checked_pool("conv_states", conv_states, weight)
    kept = kept_columns("conv_states", pool, weight.shape[1], newest_last)
    requests = count_sequences("query_start_loc", query_start_loc, device)
    check_indices("cache_indices", cache_indices, "conv_states", conv_states, requests)
    if has_initial_state is not None:
        check_tensor("has_initial_state", has_initial_state, device, FLAGS, (requests,))
    if validate_data:
        check_offsets("query_start_loc", query_start_loc, tokens)
        if cache_indices is not None:
            check_slots("cache_indices", cache_indices, conv_states.shape[0], null_block_id)

    if not requests or not dim:
        return allocate(x, zeroed=True)
    y = allocate(x)
    tile = _settings.PREFILL_TOKENS_INNERMOST if x.stride(1) == 1 else _settings.PREFILL
    chunks = tokens // (tile.rows * tile.run) + requests
    launch(
        conv_prefill_kernel,
        chunks * ceil_div(dim, tile.channels),
        x=Matrix.of(x),
        y=Matrix.of(y),
        pool=pool,
        weight=Matrix.of(weight),
        bias=Vector.of(bias),
        table=SlotTable.of(cache_indices, conv_states, null_block_id),
        has_state=Vector.of(has_initial_state),
        offsets=Vector.of(query_start_loc),
        requests=requests,
        tokens=tokens,
        dim=dim,
        WIDTH=weight.shape[1],
        KEPT=kept,
        SILU=silu,
        BLOCK_T=tile.rows,
        BLOCK_C=tile.channels,
        RUN=tile.run,
        num_warps=tile.warps,
    )
    return y
