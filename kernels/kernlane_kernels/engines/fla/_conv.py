"""FLA's convolution. Tokens come before channels, and a residual is added after the activation."""

from torch import Tensor

from ..._common.checks import FLOATS, check_tensor
from ...conv import update
from .._fallback import require_defaults
from .._unpooled import convolve


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
) -> tuple[Tensor, Tensor | None]:
    require_defaults(cp_context=(cp_context, None))
    return causal_conv1d_fwd(
        x, weight, bias, residual, initial_state, bool(output_final_state), activation, cu_seqlens
    )


def causal_conv1d_fwd(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_size: int = 64,
    layout_fallback: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Filter x [B, T, ...]. Returns y and, if asked for, new states."""
    y, states = convolve(
        x.flatten(2), _checked(x, weight, residual), bias, activation, cu_seqlens, initial_state
    )
    return _finish(y, x, residual), states.to(x.dtype) if output_final_state else None


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Filter one token of each sequence: x is [N, dim], [N, 1, ...] or [1, N, ...]. Updates `cache`."""
    weight = _checked(x, weight, residual)
    if x.ndim > 2 and 1 not in x.shape[:2]:
        raise ValueError(f"x has shape {list(x.shape)}; expected one token for each sequence")
    rows = x.flatten(2).flatten(0, 1) if x.ndim > 2 else x
    y = update.causal_conv1d_update(rows, cache, weight, bias, activation, newest_last=True)
    return _finish(y, x, residual), cache


def _checked(x: Tensor, weight: Tensor | None, residual: Tensor | None) -> Tensor:
    """The weight, once it is known that the residual can be added after the state has moved on."""
    if weight is None:
        raise ValueError("weight is None; expected a tensor")
    if residual is not None:
        check_tensor("residual", residual, x.device, FLOATS, tuple(x.shape))
    return weight


def _finish(y: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
    y = y.reshape(x.shape).contiguous()
    return y if residual is None else y.add_(residual)
