"""Any strides on any input, and no write outside the pool."""

import pytest
import torch
from kernel_calls import make_call, make_speculative_call
from kernel_checks import assert_right, assert_same_bits
from kernel_operators import CONV_PREFILL, DECODERS, KERNELS, OPERATORS, POOLED, each
from odd_tensors import scattered
from torch.nn.functional import pad

GROUPED_HEADS = {"heads": 2, "value_heads": 4}


def tensors(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def assert_right_when_scattered(call):
    # The gaps differ, so that one input's strides never fit another.
    inputs = enumerate(tensors(call.arguments()).items(), start=2)
    assert_right(call, call.launch(**{name: scattered(tensor, gap) for gap, (name, tensor) in inputs}))


@each(KERNELS)
def test_any_strides_when_packed(operator):
    assert_right_when_scattered(make_call(operator, **GROUPED_HEADS))


@each([operator for operator in KERNELS if operator is not CONV_PREFILL])
def test_any_strides_in_a_dense_batch(operator):
    assert_right_when_scattered(make_call(operator, [3, 3]).dense())


@each(DECODERS)
def test_any_strides_when_speculating(operator):
    assert_right_when_scattered(make_speculative_call(operator, [3, 2], accepted=[2, 3], columns=3))


@each(KERNELS)
def test_slices_of_a_projection_and_a_table_give_the_bits_of_the_contiguous_call(operator):
    call = make_call(operator)
    columns = {role: tensor.reshape(len(tensor), -1) for role, tensor in call.per_token().items()}
    widths = [column.shape[1] for column in columns.values()]
    # The margins leave the first slice unaligned and the rows an odd number of elements apart.
    margins = (1, 2 - sum(widths) % 2)
    projection = pad(torch.cat([*columns.values()], dim=1), margins, value=torch.nan)
    pieces = projection[:, 1 : 1 + sum(widths)].split(widths, dim=1)
    sliced = {role: piece.view(call[role].shape) for role, piece in zip(columns, pieces, strict=True)}
    table = torch.stack([torch.zeros_like(call["slots"]), call["slots"]], dim=1)
    assert_same_bits(call.but(**sliced, slots=table[:, 1]).run(), call.run())


@each(POOLED)
def test_one_layer_of_a_cache_is_updated_where_it_lies(operator):
    call = make_call(operator)
    cache = torch.stack([call["pool"]] * 3, dim=1)
    output, _ = call.but(pool=cache[:, 1]).launch()
    assert_right(call, (output, cache[:, 1]))
    assert torch.equal(cache[:, 0], call["pool"])
    assert torch.equal(cache[:, 2], call["pool"])


@each(OPERATORS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_only_the_pool_is_written(operator, dtype):
    call = make_call(operator, [2, 1], dtype=dtype)
    inputs = tensors(call.inputs)
    if operator in POOLED:
        del inputs["pool"]
    before = {role: tensor.clone() for role, tensor in inputs.items()}
    call.launch()
    assert [role for role, tensor in inputs.items() if not torch.equal(tensor, before[role])] == []
