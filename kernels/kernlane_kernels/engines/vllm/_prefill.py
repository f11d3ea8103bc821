"""vLLM's chunked delta rules. They take one state for each request, and return new ones."""

import os
from typing import Any

from torch import Tensor

from ..._common.checks import FLOATS, check_tensor
from ...delta_rule import chunked

Results = tuple[Tensor, Tensor | None]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> Results:
    """The output goes to the start of `core_attn_out`, a contiguous buffer that may be larger."""
    out = None
    if core_attn_out is not None:
        if not core_attn_out.is_contiguous() or core_attn_out.numel() < v.numel():
            raise ValueError(
                f"core_attn_out has shape {list(core_attn_out.shape)} and strides "
                f"{list(core_attn_out.stride())}; expected at least {v.numel()} contiguous values"
            )
        out = core_attn_out.view(-1)[: v.numel()].view(v.shape)
    return chunked.chunk_gated_delta_rule(
        *(q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel),
        out=out,
        **_shared(cu_seqlens, checkpoint_state, checkpoint_offsets),
    )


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
    cu_seqlens: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    *,
    safe_gate: bool = False,
    lower_bound: float | None = None,
) -> Results:
    """g is the log decay. `safe_gate` promises that it is at least `lower_bound`."""
    return chunked.chunk_kda_fwd(
        *(q, k, v, g, beta, scale, initial_state, output_final_state),
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        lower_bound=lower_bound if safe_gate else None,
        **_shared(cu_seqlens, checkpoint_state, checkpoint_offsets),
    )


def chunk_kda_with_fused_gate(*args: Any, **kwargs: Any) -> Results:
    """vLLM has this name twice. A call that names `raw_beta` is Kimi's, and any other is GLM's."""
    return (kimi_chunk_kda if "raw_beta" in kwargs else glm_chunk_kda)(*args, **kwargs)


def glm_chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    g_bias: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float = -5.0,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> Results:
    """beta has had its sigmoid. `safe_gate` selects the bounded gate."""
    return chunked.chunk_kda_fwd(
        *(q, k, v, raw_g, beta, scale, initial_state, output_final_state),
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=True,
        A_log=A_log,
        dt_bias=g_bias,
        lower_bound=lower_bound if safe_gate else None,
        **_shared(cu_seqlens, checkpoint_state, checkpoint_offsets),
    )


def kimi_chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    g_bias: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> Results:
    """beta is a logit. A `lower_bound` selects the bounded gate."""
    if out is not None:
        check_tensor("out", out, q.device, FLOATS, tuple(v.shape))
    output, final = chunked.chunk_kda_fwd(
        *(q, k, v, raw_g, raw_beta, scale, initial_state, output_final_state),
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=A_log,
        dt_bias=g_bias,
        lower_bound=lower_bound,
        **_shared(cu_seqlens, checkpoint_state, checkpoint_offsets),
    )
    return output if out is None else out.copy_(output), final


def _shared(
    cu_seqlens: Tensor | None, checkpoint_state: Tensor | None, checkpoint_offsets: Tensor | None
) -> dict[str, Any]:
    return {
        "cu_seqlens": cu_seqlens,
        "checkpoint_state": checkpoint_state,
        "checkpoint_offsets": checkpoint_offsets,
        "state_v_first": True,
        "batch_invariant": bool(int(os.environ.get("VLLM_BATCH_INVARIANT") or 0)),
    }
