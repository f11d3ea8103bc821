"""From what callers pass to what the maths needs: activated, widened, one q and k for each value head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kernlane_refs._batch import dense_spans, packed_spans, working_dtype


@dataclass(frozen=True)
class Tokens:
    q: Tensor  # [HV,tokens,K], already scaled
    k: Tensor  # [HV,tokens,K]
    v: Tensor  # [HV,tokens,V]
    g: Tensor  # [HV,tokens,K] or [HV,tokens,1]: the log decay
    beta: Tensor  # [HV,tokens,1]

    def __getitem__(self, span: slice) -> "Tokens":
        return Tokens(self.q[:, span], self.k[:, span], self.v[:, span], self.g[:, span], self.beta[:, span])

    def zero_states(self, count: int) -> Tensor:
        """[count,HV,K,V]"""
        return self.v.new_zeros(count, len(self.v), self.k.shape[-1], self.v.shape[-1])


@dataclass(frozen=True)
class Gate:
    """Turns a raw gate into a log decay."""

    a_log: Tensor | None
    bias: Tensor | None
    lower_bound: float | None

    def __call__(self, raw: Tensor) -> Tensor:
        if self.a_log is None:
            raise ValueError("A_log is None; a raw gate needs one value for each value head")
        heads = len(raw)
        a = self.a_log.to(raw.dtype).reshape(heads, 1, 1).exp()
        z = raw if self.bias is None else raw + self.bias.to(raw.dtype).reshape(heads, 1, -1)
        if self.lower_bound is None:
            return -a * torch.nn.functional.softplus(z, threshold=20)
        return self.lower_bound * torch.sigmoid(a * z)


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None,
    normalize: bool,
    gate: Gate | None = None,
    raw_beta: bool = False,
    beta_scale: float = 1.0,
) -> Tokens:
    """Takes [B,T,heads,...] tensors, and lays their batch end to end."""
    dtype = working_dtype(v)
    g, beta = (x if x.ndim == 4 else x[..., None] for x in (g, beta))
    q, k, v, g, beta = (x.flatten(0, 1).transpose(0, 1).to(dtype) for x in (q, k, v, g, beta))
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(len(v) // len(x), dim=0) for x in (q, k))
    return Tokens(
        q=q * (k.shape[-1] ** -0.5 if scale is None else scale),
        k=k,
        v=v,
        g=gate(g) if gate else g,
        beta=beta_scale * beta.sigmoid() if raw_beta else beta,
    )


def sequence_spans(v: Tensor, cu_seqlens: Tensor | None) -> list[slice]:
    return dense_spans(v.shape[0], v.shape[1]) if cu_seqlens is None else packed_spans(cu_seqlens)


def like_values(o: Tensor, v: Tensor) -> Tensor:
    """From [HV,tokens,V] back to the shape and dtype of v."""
    return o.transpose(0, 1).reshape(v.shape).to(v.dtype).contiguous()
