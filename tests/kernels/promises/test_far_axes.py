"""Along any axis of any argument, an offset may pass 32 bits. A lost 64-bit cast fails here."""

from functools import partial

import pytest
import torch
from conv_kda_calls import make_step
from kernel_calls import ON_GPU, make_call, make_speculative_call
from kernel_operators import CONV_PREFILL, DECODERS, KERNELS, each
from nsa_calls import make_selection
from odd_tensors import untouched
from operator_table import assert_same_outcome, copied, tensors_in

import kernlane_kernels

# A card would compile each kernel anew for each axis, only to do the same integer arithmetic.
__test__ = not ON_GPU

# An axis needs three elements. With two, the stride itself passes 32 bits, and Triton widens it.
SIZES = {"heads": 3, "value_heads": 3, "key_size": 16, "value_size": 16}
# Each stride is a multiple of PERIOD, and each tensor keeps to its own PLACE bytes of every period.
PERIOD, PLACE = 2**22, 2**18


def spread(tensor, axis, buffer):
    """The same values, with the last one along the axis just over 2**31 elements from the first."""
    if axis >= tensor.ndim or tensor.shape[axis] < 3:
        return tensor.clone()
    strides = list(tensor.stride())
    strides[axis] = -(-(2**31) // ((tensor.shape[axis] - 1) * PERIOD)) * PERIOD
    return buffer.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


def assert_same_along_every_axis(name, arguments):
    def outcome(arguments):
        return getattr(kernlane_kernels, name)(**arguments), tensors_in(arguments)

    expected, tensors = outcome(copied(arguments)), tensors_in(arguments)
    for axis in range(max(tensor.ndim for tensor in tensors.values())):
        buffer = untouched(12 * 2**30, torch.uint8)
        far = {key: spread(tensors[key], axis, buffer[n * PLACE :]) for n, key in enumerate(tensors)}
        assert_same_outcome(outcome(arguments | far), expected)


@each(KERNELS)
def test_packed(operator):
    assert_same_along_every_axis(operator.function, make_call(operator, [1, 1, 3], **SIZES).arguments())


@each([operator for operator in KERNELS if operator is not CONV_PREFILL])
def test_dense(operator):
    call = make_call(operator, [1] * 3, **SIZES | {"heads": 1, "value_heads": 1}).dense()
    assert_same_along_every_axis(operator.function, call.arguments())


@each(DECODERS)
def test_speculative(operator):
    call = make_speculative_call(operator, [1, 1, 3], [1, 2, 3], 3, **SIZES | {"heads": 1, "value_heads": 1})
    assert_same_along_every_axis(operator.function, call.arguments())


@pytest.mark.parametrize(
    "step",
    [partial(make_step, [1, 1, 3], [1, 2, 3]), partial(make_step, [1] * 3, dense=True, heads=(3, 3, 16, 16))],
    ids=["speculative", "dense"],
)
def test_the_fused_step(step):
    assert_same_along_every_axis("fused_conv_recurrent_kda", step())


@pytest.mark.parametrize("sizes", [{"batch": 3, "heads": (3, 1)}, {"heads": (3, 3)}], ids=["batch", "heads"])
def test_nsa(sizes):
    assert_same_along_every_axis("nsa_selection_forward", make_selection(3, **sizes)._asdict())
