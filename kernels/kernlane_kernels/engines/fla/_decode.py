"""FLA's token-by-token delta rules. Each public function has a `_fwd` below it that can work in place."""

from typing import Any

from torch import Tensor

from ...delta_rule import recurrent
from .._delta_rule import RawGate, ones_by_head, pooled_step
from .._fallback import require_defaults
from .._unpooled import kda_step
from ._options import beta_scale, log_rates


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> tuple[Tensor, Tensor | None]:
    return fused_recurrent_kda_fwd(
        *(q, k, v, g, beta, A_log, dt_bias, initial_state, scale, output_final_state),
        inplace_final_state=False,
        state_v_first=state_v_first or transpose_state_layout,
        cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
    )


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    options: dict[str, Any] = {
        "scale": scale,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        "num_accepted_tokens": num_accepted_tokens,
        "out": out,
        "sigmoid_beta": use_beta_sigmoid_in_kernel,
        "beta_scale": beta_scale(allow_neg_eigval, use_beta_sigmoid_in_kernel),
        "compute_gate": use_gate_in_kernel,
        "a_log": log_rates(A_log, v, use_gate_in_kernel),
        "g_bias": dt_bias if use_gate_in_kernel else None,
        "lower_bound": lower_bound,
    }
    if inplace_final_state:
        output, _ = recurrent.fused_recurrent_kda(
            *(q, k, v, g, beta),
            initial_state=_as_pool(initial_state, state_v_first),
            cu_seqlens=cu_seqlens,
            ssm_state_indices=ssm_state_indices,
            **options,
        )
        return output, initial_state
    require_defaults(ssm_state_indices=(ssm_state_indices, None))
    output, final = kda_step(q, k, v, g, beta, initial_state, cu_seqlens, v_first=state_v_first, **options)
    return output, final if output_final_state else None


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    elif A_log is None or g is None:
        raise ValueError("use_gate_in_kernel is set; expected g and A_log with it")
    return fused_recurrent_gated_delta_rule_fwd(
        *(q, k, v, g, gk, gv, beta, A_log, dt_bias, scale, initial_state, output_final_state),
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first or transpose_state_layout,
        cu_seqlens=cu_seqlens,
    )


def fused_recurrent_gated_delta_rule_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """g is raw if `A_log` is given. A g of None means no decay."""
    require_defaults(gk=(gk, None), gv=(gv, None))
    if g is None:
        g, A_log, dt_bias = v.new_zeros(()).expand(v.shape[:3]), None, None
    tokens = q, k, v, g, ones_by_head(v) if beta is None else beta
    options: dict[str, Any] = {
        "scale": scale,
        "cu_seqlens": cu_seqlens,
        "out": out,
        "beta_scale": beta_scale(allow_neg_eigval, use_beta_sigmoid_in_kernel),
    }
    if inplace_final_state:
        output, _ = pooled_step(
            *(*tokens, _as_pool(initial_state, state_v_first), None),
            normalize=use_qk_l2norm_in_kernel,
            gate=None if A_log is None else RawGate(A_log, dt_bias),
            raw_beta=use_beta_sigmoid_in_kernel,
            **options,
        )
        return output, initial_state
    return recurrent.fused_recurrent_gated_delta_rule(
        *tokens,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        state_v_first=state_v_first,
        use_gate_in_kernel=A_log is not None,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        **options,
    )


def _as_pool(initial_state: Tensor | None, v_first: bool) -> Tensor:
    if initial_state is None:
        raise ValueError("initial_state is None; expected the states that inplace_final_state updates")
    return initial_state if v_first else initial_state.mT
