"""The per-token inputs of a delta-rule call, checked and in the form that kernels take."""

import math
from typing import NamedTuple, Self

import torch
import triton.language as tl

from ..checks import FLOATS, check_tensor, checked_number, count_sequences
from ..data_checks import check_offsets, check_range
from ..hardware import ceil_div, launch_device
from ..runtime.replay import take_views
from ..views import Matrix, Vector, constant

HEAD_SIZES = range(16, 257)


class Tokens(NamedTuple):
    """[B, T, heads] or [B, T, heads, channels], addressed by row = b * T + t.

    The batch stride grows with T, and Triton would compile anew as its divisibility changed.
    What it exceeds T rows by, `batch_gap`, is nearly always 0.
    """

    ptr: torch.Tensor
    batch_gap: int
    row_stride: int | tl.constexpr
    head_stride: int
    channel_stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor, tiled: bool = False) -> Self:
        """`tiled` makes the row stride a constant, so that a tile's rows share one address register."""
        shape, strides = tensor.shape, tensor.stride()
        gap = strides[0] - shape[1] * strides[1] if shape[0] > 1 else 0
        row_stride = constant(strides[1]) if tiled else strides[1]
        return cls(tensor, gap, row_stride, strides[2], strides[3] if len(strides) == 4 else 0)


class Gate(NamedTuple):
    """What turns g into a log decay."""

    a_log: Vector | None  # None: g is one already
    bias: Matrix | None
    lower_bound: float | None  # None: the softplus gate

    def only(self, heads: slice) -> Self:
        a_log, bias = (None if view is None else view.ptr[heads] for view in (self.a_log, self.bias))
        return self._replace(a_log=Vector.of(a_log), bias=None if bias is None else Matrix.of(bias))


ACTIVATED = Gate(None, None, None)


class Inputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    offsets: torch.Tensor | None
    offsets_name: str
    device: torch.device
    requests: int
    tokens: int  # T: of each sequence, or of all when they are packed
    rows: int  # B * T
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    scale: float

    @property
    def is_kda(self) -> bool:
        return self.g.ndim == 4

    def only(self, heads: slice) -> Self:
        """Some value heads: whole groups, or part of one."""
        group = self.heads // self.key_heads
        key_heads = slice(heads.start // group, ceil_div(heads.stop, group))
        q, k = self.q[:, :, key_heads], self.k[:, :, key_heads]
        v, g, beta = self.v[:, :, heads], self.g[:, :, heads], self.beta[:, :, heads]
        return self._replace(q=q, k=k, v=v, g=g, beta=beta, key_heads=q.shape[2], heads=v.shape[2])

    def raw_gate(
        self,
        names: tuple[str, str],
        a_log: torch.Tensor | None,
        bias: torch.Tensor | None,
        lower_bound: float | None,
    ) -> Gate:
        """Check a raw gate's parameters, which the caller knows by `names`."""
        if a_log is None:
            raise ValueError(f"{names[0]} is None; a raw gate needs one value for each value head")
        a_log = self._reshaped(names[0], a_log, (self.heads,))
        if bias is not None:
            bias = self._reshaped(names[1], bias, (self.heads, self.key_size if self.is_kda else 1))
        return Gate(
            Vector(a_log, a_log.stride(0)),
            None if bias is None else Matrix.of(bias),
            checked_lower_bound(lower_bound),
        )

    def _reshaped(self, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        check_tensor(name, tensor, self.device, FLOATS)
        if tensor.numel() != math.prod(shape):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected as many values as {list(shape)}"
            )
        return tensor if tensor.shape == shape else take_views(tensor.reshape, shape)

    def check_data(self, *, raw_gate: bool, raw_beta: bool, lowest_gate: float = -math.inf) -> None:
        used = self.tokens
        if self.offsets is not None:
            check_offsets(self.offsets_name, self.offsets, self.tokens)
            used = int(self.offsets[-1])  # the rows after it may hold anything
        if not raw_gate:
            check_range("g", self.g[:, :used], lowest_gate, 0)
        if not raw_beta:
            check_range("beta", self.beta[:, :used], 0, 2)


def checked_lower_bound(lower_bound: float | None) -> float | None:
    if lower_bound is None:
        return None
    if checked_number("lower_bound", lower_bound) > 0:
        raise ValueError(f"lower_bound is {lower_bound}; expected at most 0, or None")
    return float(lower_bound)


def checked_inputs(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None,
    offsets: torch.Tensor | None,
    *,
    channel_gate: bool,
    offsets_name: str = "cu_seqlens",
) -> Inputs:
    device = launch_device("q", q)
    check_tensor("q", q, device, FLOATS, ("B", "T", "H", "K"))
    batch, tokens, key_heads, key_size = q.shape
    check_tensor("k", k, device, FLOATS, (batch, tokens, key_heads, key_size))
    check_tensor("v", v, device, FLOATS, (batch, tokens, "HV", "V"))
    _, _, heads, value_size = v.shape
    if not key_heads or not heads or heads % key_heads:
        raise ValueError(f"v has {heads} heads; expected a positive multiple of the {key_heads} heads of q")
    for name, size in (("q", key_size), ("v", value_size)):
        if size not in HEAD_SIZES:
            raise ValueError(f"{name} has head size {size}; expected {HEAD_SIZES[0]} to {HEAD_SIZES[-1]}")
    per_head = (batch, tokens, heads)
    check_tensor("g", g, device, FLOATS, (*per_head, key_size) if channel_gate else per_head)
    check_tensor("beta", beta, device, FLOATS, per_head)
    requests = batch
    if offsets is not None:
        requests = count_sequences(offsets_name, offsets, device)
        if batch != 1:
            raise ValueError(f"q has batch size {batch}; expected 1, as {offsets_name} packs the sequences")
    scale = key_size**-0.5 if scale is None else checked_number("scale", scale)
    sizes = requests, tokens, batch * tokens, key_heads, heads, key_size, value_size
    return Inputs(q, k, v, g, beta, offsets, offsets_name, device, *sizes, scale)
