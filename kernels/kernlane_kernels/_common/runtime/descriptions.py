"""What two calls must have in common for the record of one to serve the other."""

from collections.abc import Hashable

import torch


def describe(argument: object) -> Hashable:
    """All that a check or a launch may depend on. Triton compiles for a pointer's alignment."""
    if isinstance(argument, torch.Tensor):
        aligned = argument.data_ptr() % 16 == 0
        return (
            argument.shape,
            argument.stride(),
            argument.dtype,
            argument.device,
            aligned,
            argument.requires_grad,
        )
    if argument is None or isinstance(argument, (int, float, str)):
        return argument
    return repr(argument)


def describe_at_any_length(argument: object, length: int) -> Hashable:
    """The same without the length, if the argument is a [batch, length, ...] tensor.

    In place of the batch stride stands what it exceeds `length` rows by, which is all that kernels get.
    """
    if not isinstance(argument, torch.Tensor) or len(shape := argument.shape) < 2 or shape[1] != length:
        return describe(argument)
    batch, _, *sizes = shape
    batch_stride, *strides = argument.stride()
    gap = batch_stride - length * strides[0] if batch > 1 else 0
    aligned = argument.data_ptr() % 16 == 0
    return batch, gap, *sizes, *strides, argument.dtype, argument.device, aligned, argument.requires_grad
