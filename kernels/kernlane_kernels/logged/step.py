"""A decode step of KDA or Gated DeltaNet that goes to the log, and writes a state only when that is full."""

from typing import NamedTuple

import torch

from .._common.checks import FLOATS, check_flags, check_tensor, check_writable
from .._common.data_checks import check_longest, check_slots
from .._common.delta_rule.inputs import ACTIVATED, Inputs, Tokens, checked_inputs
from .._common.delta_rule.states import States
from .._common.runtime.compiling import Arguments, compilable
from .._common.runtime.replay import allocate, launch, replayable
from .._common.views import SlotTable, Vector, is_aligned
from ._kernel import logged_step_kernel
from ._settings import HOPPER_REGISTERS, MOST_DRAFTS, suits_hopper, sweep_tile
from .log import POOL_DTYPES, DecodeLog, LogSizes, check_log, check_requests, fields_of

__all__ = ["logged_recurrent_gated_delta_rule", "logged_recurrent_kda"]

LOWEST_BOUND = -5.0  # of a gate whose decay the kernel may undo


class LogRule(NamedTuple):
    """The kernel's `RULE`: the variant that Triton compiles."""

    NORMALIZE: bool
    RAW_BETA: bool
    BOUNDED: bool  # no gate is below LOWEST_BOUND
    IN_BF16: bool  # q, k and v are all bf16, and so are most products; otherwise all are fp32


def logged_recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    pool: torch.Tensor,
    log: DecodeLog,
    ssm_state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    sigmoid_beta: bool = False,
    a_log: torch.Tensor | None = None,
    g_bias: torch.Tensor | None = None,
    compute_gate: bool = False,
    lower_bound: float | None = -5.0,
    null_block_id: int | None = None,
    out: torch.Tensor | None = None,
    validate_data: bool = False,
) -> torch.Tensor:
    """Run KDA over 0 to 8 new tokens of each of N requests. Returns the output, shaped like v.

    As `fused_recurrent_kda`, except for:
        pool: [slots, HV, V, K]. It lags behind the log until `flush_decode_log`.
        log: from `decode_log(pool)`.
        ssm_state_indices: [N], one slot for each request.
        num_accepted_tokens: [N] tokens kept from each slot's previous step, clamped to 1 up to that step's
            length. None keeps them all.
        validate_data: also refuse a packed request of more than 8 tokens, which otherwise counts as padding.
    """
    tensors = q, k, v, g, beta, pool, *fields_of(log), ssm_state_indices, cu_seqlens, num_accepted_tokens
    options = scale, use_qk_l2norm_in_kernel, sigmoid_beta, a_log, g_bias, compute_gate, lower_bound
    return _logged_step(*tensors, *options, null_block_id, out, validate_data, channel_gate=True)


def logged_recurrent_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    pool: torch.Tensor,
    log: DecodeLog,
    ssm_state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    sigmoid_beta: bool = False,
    a_log: torch.Tensor | None = None,
    g_bias: torch.Tensor | None = None,
    compute_gate: bool = False,
    lower_bound: float | None = None,
    null_block_id: int | None = None,
    out: torch.Tensor | None = None,
    validate_data: bool = False,
) -> torch.Tensor:
    """Run Gated DeltaNet over 0 to 8 new tokens of each of N requests. Returns the output, shaped like v.

    As `logged_recurrent_kda`, with the same pool layout, except for:
        g: [B, T, HV].
        log: from `decode_log(pool, channel_gate=False)`.
        g_bias: HV biases.
    """
    tensors = q, k, v, g, beta, pool, *fields_of(log), ssm_state_indices, cu_seqlens, num_accepted_tokens
    options = scale, use_qk_l2norm_in_kernel, sigmoid_beta, a_log, g_bias, compute_gate, lower_bound
    return _logged_step(*tensors, *options, null_block_id, out, validate_data, channel_gate=False)


def _output(call: Arguments) -> torch.Tensor:
    out: torch.Tensor = call["v"].new_empty(call["v"].shape) if call["out"] is None else call["out"]
    return out


@compilable(_output, writes=("pool", *DecodeLog._fields, "out"))
@replayable
def _logged_step(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    pool: torch.Tensor,
    keys: torch.Tensor,
    updates: torch.Tensor,
    gates: torch.Tensor,
    cursors: torch.Tensor,
    ssm_state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    num_accepted_tokens: torch.Tensor | None,
    scale: float | None,
    use_qk_l2norm_in_kernel: bool,
    sigmoid_beta: bool,
    a_log: torch.Tensor | None,
    g_bias: torch.Tensor | None,
    compute_gate: bool,
    lower_bound: float | None,
    null_block_id: int | None,
    out: torch.Tensor | None,
    validate_data: bool,
    channel_gate: bool,
) -> torch.Tensor:
    inputs = checked_inputs(q, k, v, g, beta, scale, cu_seqlens, channel_gate=channel_gate)
    check_flags(use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, sigmoid_beta=sigmoid_beta)
    check_flags(compute_gate=compute_gate)
    log = DecodeLog(keys, updates, gates, cursors)
    _check_step(inputs, pool, log, out)
    check_requests(pool, ssm_state_indices, num_accepted_tokens, inputs.requests)
    table = SlotTable.of(ssm_state_indices, pool, null_block_id)
    gate = ACTIVATED
    if compute_gate:
        gate = inputs.raw_gate(("a_log", "g_bias"), a_log, g_bias, lower_bound)
    if validate_data:
        inputs.check_data(raw_gate=compute_gate, raw_beta=sigmoid_beta)
        check_slots("ssm_state_indices", ssm_state_indices, len(pool), null_block_id)
        if cu_seqlens is not None:
            check_longest("cu_seqlens", cu_seqlens, MOST_DRAFTS, "the log")

    out = allocate(v, v.shape) if out is None else out
    if not inputs.requests:
        return out.zero_()
    bounded = gate.lower_bound is not None and gate.lower_bound >= LOWEST_BOUND
    in_bf16 = q.dtype == k.dtype == v.dtype == torch.bfloat16
    tile = sweep_tile(pool, in_bf16, channel_gate)
    kernel, options = logged_step_kernel, {"maxnreg": tile.registers}
    if suits_hopper(pool, in_bf16):
        # Gluon is experimental, so a change in it must not break the calls that do without it.
        from .hopper._kernel import hopper_step_kernel

        kernel = hopper_step_kernel
        options = {"maxnreg": HOPPER_REGISTERS, "ALIGNED": is_aligned(pool)}
    launch(
        kernel,
        inputs.requests * inputs.heads,
        *(Tokens.of(tensor, tiled=tensor.ndim == 4) for tensor in (q, k, v, g, beta, out)),
        *gate,
        States.of(pool, v_first=True),
        *map(Vector.of, log),
        table=table,
        accepted=Vector.of(num_accepted_tokens),
        offsets=Vector.of(cu_seqlens),
        scale=inputs.scale,
        requests=inputs.requests,
        tokens=inputs.tokens,
        SIZES=LogSizes.of(log, tile, inputs.heads // inputs.key_heads),
        RULE=LogRule(bool(use_qk_l2norm_in_kernel), bool(sigmoid_beta), bounded, in_bf16),
        **options,
        enable_fp_fusion=False,  # or each compiled variant fuses, and so rounds, in its own way
    )
    return out


def _check_step(inputs: Inputs, pool: torch.Tensor, log: DecodeLog, out: torch.Tensor | None) -> None:
    if inputs.offsets is None and inputs.tokens > MOST_DRAFTS:
        raise ValueError(
            f"q has {inputs.tokens} tokens for each request; the log allows at most {MOST_DRAFTS}"
        )
    shape = ("slots", inputs.heads, inputs.value_size, inputs.key_size)
    check_tensor("pool", pool, inputs.device, POOL_DTYPES, shape)
    check_writable("pool", pool)
    check_log(pool, log, inputs.is_kda)
    if out is not None:
        check_tensor("out", out, inputs.device, FLOATS, tuple(inputs.v.shape))
        check_writable("out", out)
