"""What the engines' delta-rule functions share."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.hardware import ceil_div
from ..delta_rule.recurrent import fused_recurrent_gated_delta_rule, fused_recurrent_kda

CHUNK = 64  # the tokens between two states that a prefill saves
SOFTPLUS_THRESHOLD = 20.0  # from here on, softplus(x) rounds to x in fp32


class RawGate(NamedTuple):
    a_log: Tensor | None
    bias: Tensor | None
    lower_bound: float | None = None


def pooled_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor | None,
    slots: Tensor | None,
    *,
    normalize: bool,
    gate: RawGate | None = None,
    raw_beta: bool = False,
    in_place: bool = True,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Decode on a [slots, HV, V, K] pool: KDA if g has channels, else GDN. Both take `options`."""
    a_log, bias, lower_bound = gate or RawGate(None, None)
    options.update(initial_state=pool, ssm_state_indices=slots, use_qk_l2norm_in_kernel=normalize)
    if g.ndim == 3 and in_place and slots is not None and lower_bound is None:
        output, state = fused_recurrent_gated_delta_rule(
            *(q, k, v, g, beta),
            state_v_first=True,
            use_gate_in_kernel=gate is not None,
            A_log=a_log,
            dt_bias=bias,
            use_beta_sigmoid_in_kernel=raw_beta,
            **options,
        )
        assert state is not None
        return output, state
    if g.ndim == 3:  # GDN is KDA with one gate for all channels, and only KDA's function has these options.
        g = g[..., None].expand(-1, -1, -1, k.shape[-1])
        bias = None if bias is None else bias.reshape(-1, 1).expand(-1, k.shape[-1])
    return fused_recurrent_kda(
        *(q, k, v, g, beta),
        inplace_final_state=in_place,
        compute_gate=gate is not None,
        a_log=a_log,
        g_bias=bias,
        lower_bound=lower_bound,
        sigmoid_beta=raw_beta,
        **options,
    )


def packed_step(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, pool: Tensor, slots: Tensor, *, kda: bool, **options: Any
) -> tuple[Tensor, Tensor]:
    """One token a request, whose q, k and v lie side by side in [N, 2·H·K + HV·V], with raw gates."""
    if pool.ndim != 4:
        raise ValueError(f"initial_state has shape {list(pool.shape)}; expected [slots, HV, V, K]")
    _, heads, value_size, key_size = pool.shape
    values = heads * value_size
    keys = (mixed_qkv.shape[-1] - values) // 2
    if mixed_qkv.ndim != 2 or keys <= 0 or keys % key_size or 2 * keys + values != mixed_qkv.shape[1]:
        raise ValueError(
            f"mixed_qkv has shape {list(mixed_qkv.shape)}; expected [N, 2 * H * {key_size} + {values}]"
        )
    q, k, v = mixed_qkv[:, None].split_with_sizes((keys, keys, values), 2)
    q, k = (torch.unflatten(x, 2, (-1, key_size)) for x in (q, k))
    v = torch.unflatten(v, 2, (heads, -1))
    g, beta = gates_by_token(a, b, k, v, kda)
    return pooled_step(q, k, v, g, beta, pool, slots, raw_beta=True, **options)


def gates_by_token(a: Tensor, b: Tensor, k: Tensor, v: Tensor, kda: bool) -> tuple[Tensor, Tensor]:
    """Engines address these by token, whatever their shape, and may pass rows beyond the last token."""
    batch, tokens, heads, _ = v.shape

    def by_token(name: str, tensor: Tensor, *sizes: int) -> Tensor:
        if tensor.shape == (batch, tokens, *sizes):
            return tensor
        row = torch.Size(sizes).numel()
        if tensor.numel() % row or tensor.numel() < batch * tokens * row:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {[batch * tokens, *sizes]}")
        return torch.unflatten(tensor.reshape(-1, *sizes)[: batch * tokens], 0, (batch, tokens))

    return by_token("a", a, heads, *(k.shape[3:] if kda else ())), by_token("b", b, heads)


def first_rows(tensor: Tensor | None, requests: int) -> Tensor | None:
    """Engines pass index tensors that are sized for their largest batch."""
    return tensor if tensor is None or tensor.shape[0] <= requests else tensor[:requests]


def count_requests(q: Tensor, cu_seqlens: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1


def ones_by_head(v: Tensor) -> Tensor:
    """What a beta of None stands for."""
    return v.new_ones(()).expand(v.shape[:3])


def empty_chunk_states(
    k: Tensor, v: Tensor, cu_seqlens: Tensor | None, chunk_indices: Tensor | None, v_first: bool
) -> Tensor:
    """[B, chunks, HV, ...], for the state that enters each chunk."""
    batch, tokens, heads, value_size = v.shape
    if cu_seqlens is None:
        chunks = ceil_div(tokens, CHUNK)
    else:
        chunks = _count_chunks(cu_seqlens, tokens) if chunk_indices is None else len(chunk_indices)
    sizes = (value_size, k.shape[-1]) if v_first else (k.shape[-1], value_size)
    return k.new_empty(batch, chunks, heads, *sizes)


@lru_cache(maxsize=4)
def _count_chunks(cu_seqlens: Tensor, tokens: int) -> int:
    """Waits for the GPU. As in the engines, only the first layer that gets this very tensor does."""
    return sum(ceil_div(length, CHUNK) for length in cu_seqlens.diff().tolist())
