"""FLA's chunked delta rules. Its arguments for tiling, graphs and the backward pass change no result."""

from typing import Any

from torch import Tensor

from ...delta_rule import chunked
from .._delta_rule import CHUNK, empty_chunk_states
from .._fallback import Function, require_defaults
from ._options import beta_scale, log_rates

Results = tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor]
"""The output, the final states, and with `return_intermediate_states` the state that enters each chunk."""


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = CHUNK,
    transpose_state_layout: bool = False,
) -> Results:
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("lower_bound is None; expected a bound for safe_gate with use_gate_in_kernel")
    require_defaults(cp_context=(cp_context, None))
    return _prefill(
        *(chunked.chunk_kda_fwd, q, k, v, g, beta, cu_seqlens),
        v_first=state_v_first or transpose_state_layout,
        raw_beta=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        states_every=chunk_size if return_intermediate_states else None,
        use_graph=use_graph,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=log_rates(A_log, v, use_gate_in_kernel),
        dt_bias=dt_bias if use_gate_in_kernel else None,
        # For a log decay, only `safe_gate` makes the bound a promise.
        lower_bound=lower_bound if use_gate_in_kernel or safe_gate else None,
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = CHUNK,
    transpose_state_layout: bool = False,
) -> Results:
    require_defaults(cp_context=(cp_context, None))
    return _prefill(
        *(chunked.chunk_gated_delta_rule, q, k, v, g, beta, cu_seqlens),
        v_first=state_v_first or transpose_state_layout,
        raw_beta=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        states_every=chunk_size if return_intermediate_states else None,
        use_graph=use_graph,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log if use_gate_in_kernel else None,
        dt_bias=dt_bias if use_gate_in_kernel else None,
    )


def _prefill(
    operator: Function,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None,
    *,
    v_first: bool,
    raw_beta: bool,
    allow_neg_eigval: bool,
    states_every: int | None,
    use_graph: bool,
    **options: Any,
) -> Results:
    if (factor := beta_scale(allow_neg_eigval, raw_beta)) != 1:
        beta, raw_beta = factor * beta.float().sigmoid(), False
    states = None
    if states_every is not None:
        # Counting the chunks waits for the GPU, which a graph cannot.
        require_defaults(chunk_size=(states_every, CHUNK), use_graph=(use_graph, False))
        states = empty_chunk_states(k, v, cu_seqlens, None, v_first)
    output, final = operator(
        *(q, k, v, g, beta),
        cu_seqlens=cu_seqlens,
        state_v_first=v_first,
        use_beta_sigmoid_in_kernel=raw_beta,
        chunk_states=None if states is None else states.flatten(0, 1),
        **options,
    )
    return (output.to(q.dtype), final) if states is None else (output.to(q.dtype), final, states)
