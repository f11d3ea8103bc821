"""Tensors as kernels receive them: a pointer together with its strides.

Triton flattens these tuples into plain arguments. Version 3.6 fails on one that holds None or another tuple.
"""

from functools import cache
from typing import NamedTuple, Self

import torch
import triton.language as tl

from .checks import checked_integer


@cache
def constant(value: int) -> tl.constexpr:
    """A field that Triton compiles in. Making and comparing these is slow, so each value has only one."""
    return tl.constexpr(value)


class Vector(NamedTuple):
    ptr: torch.Tensor
    stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> Self | None:
        return None if tensor is None else cls(tensor, tensor.stride(0))


class Matrix(NamedTuple):
    ptr: torch.Tensor
    row_stride: int
    column_stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor, *tensor.stride())


class SlotTable(NamedTuple):
    """The pool slots of each request, and what tells a real slot from padding."""

    ptr: torch.Tensor
    request_stride: int
    column_stride: int
    columns: int
    pool_slots: int
    null_slot: int

    @classmethod
    def of(cls, indices: torch.Tensor | None, pool: torch.Tensor, null_block_id: int | None) -> Self | None:
        if indices is None:
            return None
        column_stride, columns = (indices.stride(1), indices.shape[1]) if indices.ndim == 2 else (0, 1)
        null_slot = -1 if null_block_id is None else checked_integer("null_block_id", null_block_id)
        return cls(indices, indices.stride(0), column_stride, columns, pool.shape[0], null_slot)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether Triton can tell that each row may be copied 16 bytes at a time. It knows multiples of 16."""
    *strides, last = tensor.stride()
    return last == 1 and all(step % 16 == 0 for step in (tensor.data_ptr(), *strides))
