"""Token-by-token KDA and Gated DeltaNet, for plain and speculative decoding."""

import torch

from .._common.checks import FLOATS, check_flags, check_tensor, check_writable, checked_number
from .._common.delta_rule.decoding import StepRule, StepSizes, check_speculation, decode_route, what_to_keep
from .._common.delta_rule.inputs import ACTIVATED, Gate, Inputs, Tokens, checked_inputs
from .._common.delta_rule.states import StateRoute, States, fresh_states, functional_route, state_shape
from .._common.hardware import ceil_div
from .._common.runtime.compiling import compilable
from .._common.runtime.replay import allocate, launch, replayable
from .._common.views import Vector
from . import _results
from ._drafts import Drafts, checked_drafts
from ._kernel_recurrent import recurrent_kernel
from ._settings import recurrent_tile

__all__ = ["fused_recurrent_gated_delta_rule", "fused_recurrent_kda"]


@compilable(
    _results.kda_decode, writes=("out", "final_state", "draft_states"), writes_if_returned="initial_state"
)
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
    beta_scale: float = 1.0,
    final_state: torch.Tensor | None = None,
    draft_states: torch.Tensor | None = None,
    draft_rows: torch.Tensor | None = None,
    draft_parents: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run KDA over the new tokens of N requests. Returns the output, shaped like v, and the state.

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V].
        g: [B, T, HV, K], the log decay, or with `compute_gate` the raw gate.
        beta: [B, T, HV], in 0..2, or with `sigmoid_beta` its logit.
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
        beta_scale: up to 2, the factor of beta's sigmoid.
        final_state: [N, HV, V, K], to take the final states and be returned. `initial_state` then has
            the same shape and is only read.
        draft_states: [rows, drafts, HV, V, K], to take the state after every token and be returned. The
            pool is then only read.
        draft_rows: [N] rows of `draft_states`; a negative one stores nothing. By default, n has row n.
        draft_parents: [N, drafts], for a tree: token t > 0 goes on from the stored state of its parent.
    """
    inputs = checked_inputs(q, k, v, g, beta, scale, cu_seqlens, channel_gate=True)
    check_flags(inplace_final_state=inplace_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    check_flags(sigmoid_beta=sigmoid_beta, compute_gate=compute_gate)
    gate = inputs.raw_gate(("a_log", "g_bias"), a_log, g_bias, lower_bound) if compute_gate else ACTIVATED
    beta_factor = _checked_beta_scale(beta_scale, "sigmoid_beta", sigmoid_beta)
    _check_result("out", out, inputs, tuple(v.shape))
    _check_result("final_state", final_state, inputs, (inputs.requests, *state_shape(inputs, True)))
    _check_one_destination(inplace_final_state, ssm_state_indices, final_state, draft_states)
    if validate_data:
        inputs.check_data(raw_gate=compute_gate, raw_beta=sigmoid_beta)
    if final_state is not None:
        route = functional_route(inputs, initial_state, False, True)._replace(
            final=States.of(final_state, True)
        )
    elif initial_state is None and ssm_state_indices is None:
        route = functional_route(inputs, None, inplace_final_state and draft_states is None, v_first=True)
    else:
        route = decode_route(inputs, initial_state, ssm_state_indices, null_block_id, True, validate_data)
    drafts = checked_drafts(
        inputs, route, draft_states, draft_rows, draft_parents, v_first=True, validate_data=validate_data
    )
    keep = "drafts" if drafts.states else what_to_keep(route) if inplace_final_state else "history"
    check_speculation(inputs, route, keep, num_accepted_tokens, validate_data)
    if keep == "history":
        dtype = torch.float32 if initial_state is None else initial_state.dtype
        history = fresh_states(inputs, inputs.rows, True, dtype, zeroed=True)  # the kernel skips padded rows
        route = route._replace(final=history)
    rule = StepRule.of(inputs, route, keep, normalize=use_qk_l2norm_in_kernel, raw_beta=sigmoid_beta)
    out, states = _launch(inputs, route, drafts, rule, num_accepted_tokens, gate, beta_factor, out)
    assert states is not None
    return out, states


@compilable(_results.gdn_decode, writes=("out", "draft_states"), writes_if_returned="initial_state")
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
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    out: torch.Tensor | None = None,
    beta_scale: float = 1.0,
    draft_states: torch.Tensor | None = None,
    draft_rows: torch.Tensor | None = None,
    draft_parents: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run Gated DeltaNet over the new tokens of N requests. Returns the output and the final state.

    As `fused_recurrent_kda`, except for:
        g: [B, T, HV], the log decay, or with `use_gate_in_kernel` the raw gate.
        beta: [B, T, HV], or with `use_beta_sigmoid_in_kernel` its logit.
        initial_state: [N, HV, K, V], left unchanged; or with `ssm_state_indices` a pool
            [slots, HV, K, V], updated in place and returned.
        output_final_state: without a pool, return the final states in fp32 rather than None.
        state_v_first: states end in [V, K] instead. So do `draft_states`.
        A_log, dt_bias: [HV] each. The log decay is -exp(A_log) * softplus(g + dt_bias).
    """
    inputs = checked_inputs(q, k, v, g, beta, scale, cu_seqlens, channel_gate=False)
    check_flags(output_final_state=output_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    raw_gate, raw_beta = use_gate_in_kernel, use_beta_sigmoid_in_kernel
    check_flags(use_gate_in_kernel=raw_gate, use_beta_sigmoid_in_kernel=raw_beta)
    gate = inputs.raw_gate(("A_log", "dt_bias"), A_log, dt_bias, None) if raw_gate else ACTIVATED
    beta_factor = _checked_beta_scale(beta_scale, "use_beta_sigmoid_in_kernel", raw_beta)
    _check_result("out", out, inputs, tuple(v.shape))
    if validate_data:
        inputs.check_data(raw_gate=raw_gate, raw_beta=raw_beta)
    if ssm_state_indices is None:
        route = functional_route(
            inputs, initial_state, output_final_state and draft_states is None, state_v_first
        )
    else:
        route = decode_route(
            inputs, initial_state, ssm_state_indices, null_block_id, state_v_first, validate_data
        )
    drafts = checked_drafts(
        inputs,
        route,
        draft_states,
        draft_rows,
        draft_parents,
        v_first=state_v_first,
        validate_data=validate_data,
    )
    keep = "drafts" if drafts.states else what_to_keep(route)
    check_speculation(inputs, route, keep, num_accepted_tokens, validate_data)
    rule = StepRule.of(inputs, route, keep, normalize=use_qk_l2norm_in_kernel, raw_beta=raw_beta)
    return _launch(inputs, route, drafts, rule, num_accepted_tokens, gate, beta_factor, out)


def _checked_beta_scale(beta_scale: float, flag: str, raw_beta: bool) -> float | None:
    """None for 1, which spares the kernel a product."""
    factor = checked_number("beta_scale", beta_scale)
    if not 0 <= factor <= 2:
        raise ValueError(f"beta_scale is {factor}; expected 0 to 2")
    if factor != 1 and not raw_beta:
        raise ValueError(f"beta_scale is {factor}; expected 1, as beta has no sigmoid without {flag}")
    return None if factor == 1 else factor


def _check_result(name: str, buffer: torch.Tensor | None, inputs: Inputs, shape: tuple[int, ...]) -> None:
    if buffer is not None:
        check_tensor(name, buffer, inputs.device, FLOATS, shape)
        check_writable(name, buffer)


def _check_one_destination(
    in_place: bool,
    indices: torch.Tensor | None,
    final_state: torch.Tensor | None,
    draft_states: torch.Tensor | None,
) -> None:
    chosen = {
        "inplace_final_state=False": not in_place,
        "final_state": final_state is not None,
        "draft_states": draft_states is not None,
    }
    if len(names := [name for name in chosen if chosen[name]]) > 1:
        raise ValueError(f"{' and '.join(names)} each say where the states go; expected only one of them")
    if final_state is not None and indices is not None:
        raise ValueError("ssm_state_indices is given; expected None, as final_state is no pool")


def _launch(
    inputs: Inputs,
    route: StateRoute,
    drafts: Drafts,
    rule: StepRule,
    accepted: torch.Tensor | None,
    gate: Gate,
    beta_scale: float | None,
    out: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    result = drafts.states.ptr if drafts.states else route.result
    if out is None:
        out = allocate(inputs.v, inputs.v.shape)
    if not inputs.requests:
        return out.zero_(), result  # a call with no launch is never replayed
    states = route.initial or route.final or drafts.states
    keys_innermost = states is None or states.value_stride.value != 1
    tile = recurrent_tile(inputs.requests * inputs.heads, inputs.key_size, inputs.value_size, keys_innermost)
    launch(
        recurrent_kernel,
        inputs.requests * inputs.heads * ceil_div(inputs.value_size, tile.values),
        *map(Tokens.of, (inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta, out)),
        *gate,
        *route,
        *drafts,
        accepted=Vector.of(accepted),
        offsets=Vector.of(inputs.offsets),
        scale=inputs.scale,
        beta_scale=beta_scale,
        requests=inputs.requests,
        tokens=inputs.tokens,
        SIZES=StepSizes.of(inputs, tile.values),
        RULE=rule,
        num_warps=tile.warps,
        enable_fp_fusion=False,  # or each compiled variant fuses, and so rounds, in its own way
    )
    return out, result
