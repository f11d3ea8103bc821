"""The calls of FLA and transformers, which hold one state for each sequence and have no pool."""

from typing import Any

import torch
from torch import Tensor

from .._common.checks import FLOATS, check_tensor
from ..conv.prefill import causal_conv1d_fn
from ..delta_rule.recurrent import fused_recurrent_kda
from ._delta_rule import count_requests


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Filter x [B, T, dim]. Returns y, like x, and each sequence's last W inputs, [N, dim, W]."""
    check_tensor("x", x, x.device, FLOATS, ("B" if cu_seqlens is None else 1, "T", "dim"))
    batch, tokens, dim = x.shape
    check_tensor("weight", weight, x.device, FLOATS, (dim, "width"))
    if cu_seqlens is None:
        cu_seqlens = torch.arange(batch + 1, device=x.device) * tokens
    requests = count_requests(x, cu_seqlens)
    if initial_state is None:
        states, resumes = x.new_empty(requests, *weight.shape), None
    else:
        states, resumes = initial_state.clone(), x.new_ones(requests, dtype=torch.bool)
    y = causal_conv1d_fn(
        x.flatten(0, 1).T, weight, bias, states, cu_seqlens, None, resumes, activation, newest_last=True
    )
    return torch.unflatten(y.T, 0, (batch, tokens)), states


def kda_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    v_first: bool,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """KDA decode that leaves `initial_state` alone, and returns new states in the same layout."""
    sizes = (v.shape[-1], k.shape[-1]) if v_first else (k.shape[-1], v.shape[-1])
    final = v.new_empty(count_requests(q, cu_seqlens), v.shape[-2], *sizes, dtype=dtype)
    output, _ = fused_recurrent_kda(
        *(q, k, v, g, beta),
        initial_state=initial_state if v_first or initial_state is None else initial_state.mT,
        final_state=final if v_first else final.mT,
        cu_seqlens=cu_seqlens,
        **options,
    )
    return output, final
