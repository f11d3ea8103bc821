"""An NSA call that cannot be right raises ValueError, naming the argument and its value."""

import math

import pytest
import torch
from launch_probes import same_bits
from nsa_calls import BLOCK_SIZE, assert_right, make_packed, make_selection, offsets_tensor

each_tensor = pytest.mark.parametrize("name", ["q", "k", "v", "block_idx"])


def assert_refused(call, name, value, **options):
    with pytest.raises(ValueError, match=rf"^{name}\b.*{value}.*expected"):
        call.run(**options)


@each_tensor
@pytest.mark.parametrize(
    ("spoil", "value"),
    [
        pytest.param(lambda x: x[0], "shape", id="three axes"),
        pytest.param(lambda x: x.double(), "float64", id="float64"),
        pytest.param(lambda x: x.short(), "int16", id="int16"),
        pytest.param(lambda x: x.to("meta"), "meta", id="device"),
        pytest.param(lambda x: None, "None", id="None"),
    ],
)
def test_a_tensor_of_the_wrong_kind(name, spoil, value):
    call = make_selection(5)
    assert_refused(call.but(**{name: spoil(call.tensors[name])}), name, value)


@pytest.mark.parametrize(
    ("name", "axis"),
    [("k", 0), ("k", 3), *[("v", n) for n in range(4)], *[("block_idx", n) for n in range(3)]],
)
def test_sizes_that_disagree(name, axis):
    call = make_selection(5)
    doubled = call.tensors[name].repeat_interleave(2, dim=axis)
    assert_refused(call.but(**{name: doubled}), name, ", ".join(map(str, doubled.shape)))


@pytest.mark.parametrize("name", ["k", "v"])
def test_mixed_dtypes(name):
    call = make_selection(5)
    assert_refused(call.but(**{name: call.tensors[name].half()}), name, "float16")


@pytest.mark.parametrize("heads", [(4, 3), (2, 4), (4, 0)], ids=str)
def test_key_heads_that_do_not_divide_the_query_heads(heads):
    assert_refused(make_selection(5, heads=heads), "k", heads[1])


@pytest.mark.parametrize("size", [15, 257])
def test_a_head_size_out_of_range(size):
    assert_refused(make_selection(5, size=size), "q", size)


@pytest.mark.parametrize("block_size", [0, -16, 8, 48, 256, "64", None])
def test_a_block_size_that_is_not_offered(block_size):
    assert_refused(make_selection(5).but(block_size=block_size), "block_size", block_size)


@pytest.mark.parametrize("scale", [math.nan, math.inf, -math.inf])
def test_a_scale_that_is_not_finite(scale):
    assert_refused(make_selection(5), "scale", scale, scale=scale)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_an_input_that_requires_grad_needs_grad_mode_off(name):
    call = make_selection(9)
    call.tensors[name].requires_grad_()
    with pytest.raises(ValueError, match=rf"^{name} requires grad"):
        call.run()
    with torch.no_grad():
        assert_right(call)


@pytest.mark.parametrize("tokens", [BLOCK_SIZE + 1, 2 * BLOCK_SIZE])
def test_validation_refuses_only_entries_past_the_last_block(tokens):
    call = make_selection(tokens).with_lists([1, -9, 1])
    assert same_bits(call.run(validate_data=True), call.run())
    call.block_idx[0, -1, 3, 1] = 2
    assert_refused(call, "block_idx", 2, validate_data=True)


def test_fewer_keys_than_queries():
    call = make_selection(5)
    assert_refused(call.but(k=call.k[:, :, :4], v=call.v[:, :, :4]), "k", "4 tokens")


def test_offsets_that_do_not_fit_the_call():
    call, offsets = make_packed([(1, 5), (2, 4)])
    queries, keys = offsets.values()
    assert_refused(call, "k", "9 tokens", cu_seqlens=queries)
    assert_refused(call, "cu_seqlens", "None", cu_seqlens_k=keys)
    assert_refused(call, "cu_seqlens", "tuple", cu_seqlens=(queries, keys))
    assert_refused(call, "cu_seqlens", "float32", cu_seqlens=queries.float(), cu_seqlens_k=keys)
    assert_refused(call, "cu_seqlens_k", "shape", cu_seqlens=queries, cu_seqlens_k=keys[1:])
    assert_refused(make_selection(3, batch=2), "q", "batch of 2", cu_seqlens=queries)


@pytest.mark.parametrize(
    ("name", "wrong", "value"),
    [
        ("cu_seqlens", [0, 1, 4], "4"),
        ("cu_seqlens", [0, 3, 2], "falls"),
        ("cu_seqlens_k", [0, 5, 10], "10"),
        ("cu_seqlens_k", [0, 8, 9], "sequence 1 only 1 keys"),
    ],
)
def test_validation_refuses_bad_offsets(name, wrong, value):
    call, offsets = make_packed([(1, 5), (2, 4)])
    call = call.with_lists([0])
    assert_right(call, validate_data=True, **offsets)
    assert_refused(call, name, value, validate_data=True, **offsets | {name: offsets_tensor(wrong)})


def test_validation_accepts_lists_of_no_entries():
    o, _ = make_selection(5, entries=0).run(validate_data=True)
    assert not o.any()
