"""The arguments that both convolution calls take: the filter and the pool."""

from typing import NamedTuple

import torch

from ..checks import FLOATS, INDICES, check_flags, check_pool_rows, check_tensor, check_writable

WIDTHS = range(2, 8)


class ConvPool(NamedTuple):
    ptr: torch.Tensor
    slot_stride: int
    channel_stride: int
    column_stride: int
    columns: int


def check_filter(weight: torch.Tensor, bias: torch.Tensor | None, dim: int, device: torch.device) -> None:
    check_tensor("weight", weight, device, FLOATS, (dim, "width"))
    if weight.shape[1] not in WIDTHS:
        raise ValueError(f"weight has width {weight.shape[1]}; expected {WIDTHS[0]} to {WIDTHS[-1]}")
    if bias is not None:
        check_tensor("bias", bias, device, FLOATS, (dim,))


def checked_pool(name: str, pool: torch.Tensor, weight: torch.Tensor) -> ConvPool:
    dim, width = weight.shape
    check_tensor(name, pool, weight.device, FLOATS, ("slots", dim, "columns"))
    check_writable(name, pool)
    columns = pool.shape[2]
    if columns < width - 1:
        raise ValueError(f"{name} has {columns} columns; expected at least {width - 1} for width {width}")
    slot_stride, channel_stride, column_stride = pool.stride()
    return ConvPool(pool, slot_stride, channel_stride, column_stride, columns)


def kept_columns(name: str, pool: ConvPool, width: int, newest_last: bool) -> int:
    """How many inputs a slot keeps. FLA and transformers keep one more than the filter will need."""
    check_flags(newest_last=newest_last)
    if newest_last and pool.columns != width:
        raise ValueError(f"{name} has {pool.columns} columns; expected {width}, the width, with newest_last")
    return width if newest_last else width - 1


def check_indices(
    name: str, indices: torch.Tensor | None, pool_name: str, pool: torch.Tensor, requests: int
) -> None:
    if indices is None:
        check_pool_rows(pool_name, pool, requests)
    else:
        check_tensor(name, indices, pool.device, INDICES, (requests,))


def uses_silu(activation: str | bool | None) -> bool:
    if isinstance(activation, torch.Tensor) or activation not in (None, False, True, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}; expected None, False, True, 'silu' or 'swish'")
    return bool(activation)
