"""The kernels as Hugging Face transformers calls them.

Delta-rule states are [N, HV, K, V] and are never changed. The convolution's is [B, dim, W], newest last.
A model hands all of its own keyword arguments down to these functions, so they accept any.
"""

from typing import Any

from torch import Tensor

from ..conv import update
from ..delta_rule import chunked, recurrent
from ._fallback import Function, require_defaults
from ._rebinding import REBINDER, Replacements
from ._unpooled import convolve, kda_step

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "install",
]


def install() -> None:
    """Run the linear-attention layers of every KDA and GDN model on these kernels, loaded or not."""
    REBINDER.add(REPLACEMENTS)


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    """Filter [B, dim, T]. The model has put any history in front, and keeps the state itself."""
    require_defaults(dilation=(dilation, 1), seq_idx=(kwargs.get("seq_idx"), None))
    return convolve(hidden_states.mT, weight, bias, activation, kwargs.get("cu_seqlens"))[0].mT


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    return update.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation, newest_last=True)


def chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_size` does not change the result, and is not used."""
    return chunked.chunk_gated_delta_rule(
        *(query, key, value, g, beta),
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=_offsets(kwargs),
    )


def fused_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    return recurrent.fused_recurrent_gated_delta_rule(
        *(query, key, value, g, beta),
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=_offsets(kwargs),
    )


def chunk_kda(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_size` does not change the result, and is not used."""
    return chunked.chunk_kda_fwd(
        *(query, key, value, g, beta),
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=_offsets(kwargs),
    )


def fused_recurrent_kda(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    output, state = kda_step(
        *(query, key, value, g, beta, initial_state, _offsets(kwargs)),
        v_first=False,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )
    return output, state if output_final_state else None


# transformers would pass these on to FLA. No model of its own sets one.
_FLA_OPTIONS = (
    "allow_neg_eigval",
    "cp_context",
    "gk",
    "gv",
    "return_intermediate_states",
    "scale",
    "state_v_first",
    "use_beta_sigmoid_in_kernel",
    "use_gate_in_kernel",
)


def _offsets(kwargs: dict[str, Any]) -> Tensor | None:
    """`cu_seqlens`, once it is known that no other keyword argument would change the result."""
    for name in _FLA_OPTIONS:
        if kwargs.get(name, False) is not False:
            require_defaults(**{name: (kwargs[name], None)})
    offsets: Tensor | None = kwargs.get("cu_seqlens")
    if offsets is None:
        require_defaults(seq_idx=(kwargs.get("seq_idx"), None))
    return offsets


_CONV: dict[str, Function] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
}
_GDN: dict[str, Function] = _CONV | {
    "torch_chunk_gated_delta_rule": chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
}
_KDA: dict[str, Function] = _CONV | {
    "chunk_kimi_delta_attention": chunk_kda,
    "recurrent_kimi_delta_attention": fused_recurrent_kda,
}
_MODELS = {
    "bailing_hybrid": _KDA,
    "glm5_next": _KDA,
    "kimi_linear": _KDA,
    "lara_mini": _GDN,
    "olmo_hybrid": _GDN,
    "qwen3_5": _GDN,
    "qwen3_5_moe": _GDN,
    "qwen3_next": _GDN,
    "qwen4": _GDN,
    "qwen4_exp": _GDN,
    "qwen4_moe": _GDN,
}
REPLACEMENTS: Replacements = {f"transformers.models.{m}.modeling_{m}": own for m, own in _MODELS.items()}
