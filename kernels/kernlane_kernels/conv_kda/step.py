"""The convolution's update and the KDA step together, plain or speculative."""

from typing import NamedTuple

import torch

from .._common.checks import FLOATS, check_flags, check_pool_rows, check_tensor, check_writable
from .._common.conv.arguments import ConvPool, check_filter, checked_pool, uses_silu
from .._common.data_checks import check_longest, check_range, check_slots
from .._common.delta_rule.decoding import StepRule, StepSizes, check_speculation, decode_route, what_to_keep
from .._common.delta_rule.inputs import ACTIVATED, HEAD_SIZES, Inputs, Tokens, checked_inputs
from .._common.hardware import launch_device, next_power_of_2
from .._common.runtime.compiling import Arguments, compilable
from .._common.runtime.replay import allocate, launch, replayable, take_views
from .._common.views import Matrix, SlotTable, Vector
from ._kernel import conv_kda_kernel
from ._settings import step_tile

__all__ = ["fused_conv_recurrent_kda"]


class Convolution(NamedTuple):
    """The kernel's `CONV`, which Triton compiles in."""

    WIDTH: int
    SILU: bool
    LANES: int  # room for a tile's q, k and v channels in one row


def _result(call: Arguments) -> torch.Tensor:
    out: torch.Tensor | None = call["out"]
    x: torch.Tensor = call["x"]
    return x.new_empty((*x.shape[:2], *call["initial_state"].shape[1:3])) if out is None else out


@compilable(_result, writes=("conv_state", "initial_state", "out"))
@replayable
def fused_conv_recurrent_kda(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor,
    *,
    activation: str | bool | None = "silu",
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: torch.Tensor | None = None,
    ssm_state_indices: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    sigmoid_beta: bool = False,
    a_log: torch.Tensor | None = None,
    g_bias: torch.Tensor | None = None,
    compute_gate: bool = False,
    lower_bound: float | None = -5.0,
    null_block_id: int | None = None,
    validate_data: bool = False,
) -> torch.Tensor:
    """`causal_conv1d_update` on x, then `fused_recurrent_kda` on its result. Returns o, [B, T, HV, V].

    The arguments are theirs, except for:
        x: [B, T, 2 * H * K + HV * V]: q, k and v side by side. H follows from the pool's shape.
        initial_state: the pool [slots, HV, V, K], which is required, and always updated in place.
        ssm_state_indices: [N] slots in both pools, or a table whose column 0 is the convolution's slot.
    """
    q, k, v = take_views(_split, x, g, initial_state, packed=cu_seqlens is not None)
    inputs = checked_inputs(q, k, v, g, beta, scale, cu_seqlens, channel_gate=True)
    check_filter(weight, bias, x.shape[2], inputs.device)
    silu = uses_silu(activation)
    conv_pool = checked_pool("conv_state", conv_state, weight)
    check_flags(use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    check_flags(sigmoid_beta=sigmoid_beta, compute_gate=compute_gate)
    gate = inputs.raw_gate(("a_log", "g_bias"), a_log, g_bias, lower_bound) if compute_gate else ACTIVATED
    if out is not None:
        check_tensor("out", out, inputs.device, FLOATS, tuple(v.shape))
        check_writable("out", out)
    route = decode_route(inputs, initial_state, ssm_state_indices, null_block_id, True, validate_data)
    keep = what_to_keep(route)
    check_speculation(inputs, route, keep, num_accepted_tokens, validate_data)
    if ssm_state_indices is None:
        check_pool_rows("conv_state", conv_state, inputs.requests)
    elif validate_data:
        first_column = ssm_state_indices[:, 0] if route.has_columns else ssm_state_indices
        check_slots("ssm_state_indices", first_column, conv_state.shape[0], null_block_id)
    if num_accepted_tokens is not None:
        _check_room_for_drafts(inputs, conv_pool, weight.shape[1], num_accepted_tokens, validate_data)
    if validate_data:
        inputs.check_data(raw_gate=compute_gate, raw_beta=sigmoid_beta)

    if out is None:
        out = allocate(x, v.shape)
    if not inputs.requests:
        return out.zero_()  # a call with no launch is never replayed
    block_k = next_power_of_2(inputs.key_size)
    tile = step_tile(inputs, block_k, initial_state)
    launch(
        conv_kda_kernel,
        inputs.requests * inputs.key_heads,
        *map(Tokens.of, (take_views(x.unsqueeze, 2), g, beta, out)),
        weight=Matrix.of(weight),
        bias=Vector.of(bias),
        a_log=gate.a_log,
        gate_bias=gate.bias,
        lower_bound=gate.lower_bound,
        conv_pool=conv_pool,
        conv_table=SlotTable.of(ssm_state_indices, conv_state, null_block_id),
        pool=route.initial,
        table=route.table,
        accepted=Vector.of(num_accepted_tokens),
        offsets=Vector.of(cu_seqlens),
        scale=inputs.scale,
        requests=inputs.requests,
        tokens=inputs.tokens,
        SIZES=StepSizes.of(inputs, tile.values),
        RULE=StepRule.of(inputs, route, keep, normalize=use_qk_l2norm_in_kernel, raw_beta=sigmoid_beta),
        CONV=Convolution(weight.shape[1], silu, LANES=next_power_of_2(2 * block_k + tile.values)),
        RUNS=tile.runs,
        num_warps=tile.warps,
        maxnreg=tile.registers,
        enable_fp_fusion=False,  # or each compiled variant fuses, and so rounds, in its own way
    )
    return out


def _split(x: torch.Tensor, g: torch.Tensor, pool: torch.Tensor, packed: bool) -> list[torch.Tensor]:
    """Views of x as q, k and v. The caller has no such arguments, so what they must fit is checked here."""
    device = launch_device("x", x)
    check_tensor("x", x, device, FLOATS, ("B", "T", "channels"))
    batch, tokens, channels = x.shape
    if packed and batch != 1:
        raise ValueError(f"x has batch size {batch}; expected 1, as cu_seqlens packs the sequences")
    check_tensor("initial_state", pool, device, FLOATS, ("slots", "HV", "V", "K"))
    _, heads, value_size, key_size = pool.shape
    if not heads or key_size not in HEAD_SIZES or value_size not in HEAD_SIZES:
        raise ValueError(
            f"initial_state has shape {list(pool.shape)}; "
            f"expected at least one head, and V and K from {HEAD_SIZES[0]} to {HEAD_SIZES[-1]}"
        )
    check_tensor("g", g, device, FLOATS, (batch, tokens, heads, key_size))
    key_heads, left_over = divmod(channels - heads * value_size, 2 * key_size)
    if left_over or key_heads < 1 or heads % key_heads:
        raise ValueError(
            f"x has {channels} channels; expected 2 * H * {key_size} + {heads} * {value_size} for "
            f"initial_state of shape {list(pool.shape)}, where H divides {heads}"
        )
    shapes = [(key_heads, key_size), (key_heads, key_size), (heads, value_size)]
    parts = x.split_with_sizes([count * size for count, size in shapes], dim=2)
    return [torch.unflatten(part, 2, shape) for part, shape in zip(parts, shapes, strict=True)]


def _check_room_for_drafts(
    inputs: Inputs, conv_pool: ConvPool, width: int, accepted: torch.Tensor, validate_data: bool
) -> None:
    most_drafts = conv_pool.columns - width + 2
    if inputs.offsets is None and inputs.tokens > most_drafts:
        raise ValueError(
            f"conv_state has {conv_pool.columns} columns; expected at least {width - 2 + inputs.tokens} "
            f"to speculate with x of length {inputs.tokens}"
        )
    if validate_data:
        check_range("num_accepted_tokens", accepted, 1, most_drafts)
        if inputs.offsets is not None:
            check_longest("cu_seqlens", inputs.offsets, most_drafts, "conv_state")
