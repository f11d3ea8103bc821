"""A call whose tensors are spread out along one axis at a time, until their offsets pass 32 bits."""

import torch
from odd_tensors import untouched
from operator_table import assert_same_outcome, copied, tensors_in

import kernlane_kernels

# Each tensor keeps to its own PLACE bytes of every stride.
STRIDE, PLACE = 2**30, 2**19


def spread(tensor, axis, buffer):
    """The same values, with each one along the axis 2**31 elements from the next but one.

    An axis needs three elements. With two, the stride itself passes 32 bits, and Triton widens it.
    """
    if axis >= tensor.ndim or tensor.shape[axis] < 3:
        return tensor.clone()
    assert tensor.nbytes <= PLACE
    strides = list(tensor.stride())
    strides[axis] = STRIDE
    return buffer.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


def assert_same_along_every_axis(name, arguments):
    def outcome(arguments):
        return getattr(kernlane_kernels, name)(**arguments), tensors_in(arguments)

    expected = outcome(copied(arguments))
    tensors = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}
    for axis in range(max(tensor.ndim for tensor in tensors.values())):
        buffer = untouched(2**41, torch.uint8)
        far = {key: spread(tensors[key], axis, buffer[n * PLACE :]) for n, key in enumerate(tensors)}
        assert_same_outcome(outcome(copied(arguments) | far), expected)
