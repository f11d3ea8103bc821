"""Token-by-token KDA and Gated DeltaNet, for plain and speculative decoding."""

import torch

from .._common.checks import FLOATS, check_flags, check_tensor, check_writable
from .._common.delta_rule.decoding import StepRule, StepSizes, check_speculation, decode_route, what_to_keep
from .._common.delta_rule.inputs import ACTIVATED, Gate, Inputs, Tokens, checked_inputs
from .._common.delta_rule.states import StateRoute, fresh_states, functional_route
from .._common.hardware import ceil_div
from .._common.runtime.compiling import compilable
from .._common.runtime.replay import allocate, launch, replayable
from .._common.views import Vector
from . import _results
from ._kernel_recurrent import recurrent_kernel
from ._settings import recurrent_tile

__all__ = ["fused_recurrent_gated_delta_rule", "fused_recurrent_kda"]


@compilable(_results.kda_decode, writes=("out",), writes_if_returned="initial_state")
@replayable
def fused_recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    inplace_final_state: bool = True,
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
    *,
    null_block_id: int | None = None,
    validate_data: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run KDA over the new tokens of N requests. Returns the output, shaped like v, and the state.

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V].
        g: [B, T, HV, K], the log decay, or with `compute_gate` the raw gate.
        beta: [B, T, HV], in 0..1, or with `sigmoid_beta` its logit.
        scale: of the output; K ** -0.5 by default.
        initial_state: a pool [slots, HV, V, K], updated in place and returned. None starts from zero.
        inplace_final_state: if false, leave the pool alone and return every token's state,
            [B * T, HV, V, K].
        cu_seqlens: [N + 1] offsets of packed requests; B is then 1.
        ssm_state_indices: [N] slots, or a table [N, columns]: request n then starts from column
            `num_accepted_tokens[n] - 1`, and its state after token t goes to column t.
        num_accepted_tokens: [N] tokens kept from the previous step, its first included.
        out: where to write the output.
        a_log, g_bias, lower_bound: the raw gate's HV log rates, HV * K biases and bound.
            A bound of None selects the softplus gate.
        null_block_id: a slot number that marks padding, as negative ones do.
        validate_data: also check indices and the ranges of g and beta, which waits for the GPU.
    """
    inputs = checked_inputs(q, k, v, g, beta, scale, cu_seqlens, channel_gate=True)
    check_flags(inplace_final_state=inplace_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    check_flags(sigmoid_beta=sigmoid_beta, compute_gate=compute_gate)
    gate = inputs.raw_gate(("a_log", "g_bias"), a_log, g_bias, lower_bound) if compute_gate else ACTIVATED
    if out is not None:
        check_tensor("out", out, inputs.device, FLOATS, tuple(v.shape))
        check_writable("out", out)
    if validate_data:
        inputs.check_data(raw_gate=compute_gate, raw_beta=sigmoid_beta)
    if initial_state is None and ssm_state_indices is None:
        route = functional_route(inputs, None, keep_final=inplace_final_state, v_first=True)
    else:
        route = decode_route(inputs, initial_state, ssm_state_indices, null_block_id, True, validate_data)
    keep = what_to_keep(route) if inplace_final_state else "history"
    check_speculation(inputs, route, keep, num_accepted_tokens, validate_data)
    if keep == "history":
        dtype = torch.float32 if initial_state is None else initial_state.dtype
        history = fresh_states(inputs, inputs.rows, True, dtype, zeroed=True)  # the kernel skips padded rows
        route = route._replace(final=history)
    rule = StepRule.of(inputs, route, keep, normalize=use_qk_l2norm_in_kernel, raw_beta=sigmoid_beta)
    out = _launch(inputs, route, rule, num_accepted_tokens, gate, out)
    assert route.result is not None
    return out, route.result


@compilable(_results.output_and_state, writes_if_returned="initial_state")
@replayable
def fused_recurrent_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: torch.Tensor | None = None,
    state_v_first: bool = False,
    ssm_state_indices: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    null_block_id: int | None = None,
    validate_data: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run Gated DeltaNet over the new tokens of N requests. Returns the output and the final state.

    As `fused_recurrent_kda`, except for:
        g: [B, T, HV], the log decay.
        initial_state: [N, HV, K, V], left unchanged; or with `ssm_state_indices` a pool
            [slots, HV, K, V], updated in place and returned.
        output_final_state: without a pool, return the final states in fp32 rather than None.
        state_v_first: states end in [V, K] instead.
    """
    inputs = checked_inputs(q, k, v, g, beta, scale, cu_seqlens, channel_gate=False)
    check_flags(output_final_state=output_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    if validate_data:
        inputs.check_data(raw_gate=False, raw_beta=False)
    if ssm_state_indices is None:
        route = functional_route(inputs, initial_state, output_final_state, state_v_first)
    else:
        route = decode_route(
            inputs, initial_state, ssm_state_indices, null_block_id, state_v_first, validate_data
        )
    keep = what_to_keep(route)
    check_speculation(inputs, route, keep, num_accepted_tokens, validate_data)
    rule = StepRule.of(inputs, route, keep, normalize=use_qk_l2norm_in_kernel, raw_beta=False)
    return _launch(inputs, route, rule, num_accepted_tokens), route.result


def _launch(
    inputs: Inputs,
    route: StateRoute,
    rule: StepRule,
    accepted: torch.Tensor | None,
    gate: Gate = ACTIVATED,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    if out is None:
        out = allocate(inputs.v, inputs.v.shape)
    if not inputs.requests:
        return out.zero_()  # a call with no launch is never replayed
    states = route.initial or route.final
    keys_innermost = states is None or states.value_stride.value != 1
    tile = recurrent_tile(inputs.requests * inputs.heads, inputs.key_size, inputs.value_size, keys_innermost)
    launch(
        recurrent_kernel,
        inputs.requests * inputs.heads * ceil_div(inputs.value_size, tile.values),
        *map(Tokens.of, (inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta, out)),
        *gate,
        *route,
        accepted=Vector.of(accepted),
        offsets=Vector.of(inputs.offsets),
        scale=inputs.scale,
        requests=inputs.requests,
        tokens=inputs.tokens,
        SIZES=StepSizes.of(inputs, tile.values),
        RULE=rule,
        num_warps=tile.warps,
        enable_fp_fusion=False,  # or each compiled variant fuses, and so rounds, in its own way
    )
    return out
