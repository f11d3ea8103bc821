"""Argument checks. Each error names the argument, its value and what is accepted."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
FLAGS = (torch.bool, torch.uint8, *INDICES)

Shape = tuple[int | str, ...]
"""A number must match; a name stands for any size."""


def check_tensor(
    name: str, tensor: torch.Tensor, device: torch.device, dtypes: Sequence[torch.dtype], *shapes: Shape
) -> None:
    """Require a tensor on `device`, of one of `dtypes` and, if any are given, one of `shapes`."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} is {type(tensor).__name__}; expected a tensor")
    actual = tensor.shape
    if shapes and actual not in shapes and not _fits_any(actual, shapes):
        accepted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} has shape {list(actual)}; expected {accepted}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}; expected {device}, like the first argument")
    check_no_grad(name, tensor)


def check_no_grad(name: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, and this operator has no backward; call it under torch.no_grad()"
        )


def _fits_any(actual: torch.Size, shapes: Sequence[Shape]) -> bool:
    """In plain loops, which take half the time of `any` and `all`."""
    for shape in shapes:
        if len(shape) == len(actual):
            for axis, wanted in enumerate(shape):
                if not isinstance(wanted, str) and wanted != actual[axis]:
                    break
            else:
                return True
    return False


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """An expanded tensor holds one element at many positions, so writes to it would race."""
    strides = tensor.stride()
    if 0 not in strides or not tensor.numel():
        return
    if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, strides, strict=True)):
        raise ValueError(f"{name} has strides {list(strides)}; it is written, so it cannot be expanded")


def count_sequences(name: str, offsets: torch.Tensor, device: torch.device) -> int:
    check_tensor(name, offsets, device, INDICES, ("sequences + 1",))
    if not offsets.numel():
        raise ValueError(f"{name} has shape [0]; expected at least the leading 0")
    return offsets.numel() - 1


def check_pool_rows(name: str, pool: torch.Tensor, requests: int) -> None:
    """Without indices, request n uses row n."""
    if pool.shape[0] < requests:
        raise ValueError(
            f"{name} has {pool.shape[0]} rows; expected one for each of the {requests} requests, "
            "or slot indices"
        )


def checked_number(name: str, value: float) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}; expected a finite number")
    return float(value)


def checked_integer(name: str, value: int) -> int:
    if not isinstance(value, Integral):
        raise ValueError(f"{name} is {value!r}; expected an integer")
    return int(value)


def check_flags(**flags: object) -> None:
    """Catches a tensor that was passed in the wrong position."""
    for name, flag in flags.items():
        if flag is not None and not isinstance(flag, int):
            raise ValueError(f"{name} is {type(flag).__name__}; expected True or False")
