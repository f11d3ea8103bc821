"""Which inputs the VDN kernel takes, which go to the eager chain, and which are refused."""

import pytest
import torch
from kernel_checks import in_both_packages, needs_gpu
from launch_probes import same_bits
from odd_tensors import scattered
from vdn_calls import SOLVING_RULES, Frames, assert_factors_match, assert_in_band, make_frames

from kernlane_kernels import can_use_vdn_delta_factors

each_input = pytest.mark.parametrize("name", Frames._fields)
each_rule = pytest.mark.parametrize("rule", [*SOLVING_RULES, "sana_scaled"])
fused_or_not = pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])

NEVER_RIGHT = {
    "integers": lambda x: x.int(),
    "too narrow": lambda x: x[..., :64].contiguous(),
    "a scalar": lambda x: x.sum(),
    "None": lambda x: None,
    "requires grad": lambda x: x.requires_grad_(),
}
NOT_FOR_THE_KERNEL = NEVER_RIGHT | {
    "bf16": lambda x: x.bfloat16(),
    "float64": lambda x: x.double(),
    "strided": lambda x: scattered(x, 2),
    "expanded": lambda x: x[:1].expand_as(x),
    "another device": lambda x: x.to("meta"),
}


def spoiled(name, spoil):
    frames = make_frames(2)
    return frames.but(**{name: spoil(getattr(frames, name))})


def assert_kernel_refuses(frames, name):
    assert can_use_vdn_delta_factors(*frames) is False
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        frames.run()


def unaligned(tensor, offset):
    return tensor.new_empty(offset + tensor.numel())[offset:].view_as(tensor).copy_(tensor)


@each_input
@pytest.mark.parametrize("fault", NOT_FOR_THE_KERNEL)
def test_the_kernel_refuses_what_it_cannot_use(name, fault):
    assert_kernel_refuses(spoiled(name, NOT_FOR_THE_KERNEL[fault]), name)


@pytest.mark.parametrize("name", ["B", "alpha"])
def test_batches_are_not_broadcast(name):
    assert_kernel_refuses(spoiled(name, lambda x: x[:1]), name)


@pytest.mark.parametrize("size", [64, 256])
def test_the_kernel_has_one_size(size):
    assert_kernel_refuses(make_frames(1, size=size), "A")


@needs_gpu
def test_cpu_tensors_need_the_interpreter():
    frames = make_frames(2).map(torch.Tensor.cpu)
    assert_kernel_refuses(frames, "A")
    assert_factors_match(frames.apply("vdn_solve", fused=True), frames.expected())


def test_inputs_may_require_grad_when_grad_mode_is_off():
    frames = make_frames(1).map(torch.Tensor.requires_grad_)
    with torch.no_grad():
        assert can_use_vdn_delta_factors(*frames) is True
        assert_in_band(frames)


@pytest.mark.parametrize("gain", [1, 1e4], ids=["iteration", "elimination"])
def test_unaligned_pointers_give_the_same_bits(gain):
    frames = make_frames(2, gain=gain)
    shifted = Frames(*map(unaligned, frames, (1, 2, 3)))
    assert all(tensor.data_ptr() % 16 for tensor in shifted)
    assert can_use_vdn_delta_factors(*shifted)
    assert same_bits(shifted.run(), frames.run())


def test_fused_means_the_kernel_where_it_can_be_used():
    frames = make_frames(1)
    kernel = frames.run()
    assert same_bits(frames.apply("vdn_solve", fused=True), kernel)
    assert not same_bits(frames.apply("vdn_solve"), kernel)


@each_rule
def test_strided_inputs_go_to_the_eager_chain(rule):
    frames = make_frames(2)
    strided = Frames(*map(scattered, frames, (2, 3, 4)))
    assert_factors_match(strided.apply(rule, fused=True), frames.expected(rule))


@each_rule
@fused_or_not
def test_inputs_are_neither_written_nor_returned(rule, fused):
    frames = make_frames(1)
    before = frames.map(torch.clone)
    for factor in frames.apply(rule, tokens=1, fused=fused):
        factor.zero_()
    assert same_bits(frames, before)


@each_input
@fused_or_not
@pytest.mark.parametrize("fault", NEVER_RIGHT)
def test_no_rule_takes_a_wrong_input(name, fault, fused):
    frames = spoiled(name, NEVER_RIGHT[fault])
    for rule in (*SOLVING_RULES, "sana_scaled"):
        with pytest.raises(ValueError, match=rf"^{name}\b"):
            frames.apply(rule, fused=fused)


@in_both_packages
def test_an_unknown_rule(package):
    with pytest.raises(ValueError, match=r"^rule is 'vdn'.*vdn_solve.*vdn_scaled.*sana_scaled"):
        make_frames(1).apply("vdn", package=package)


@in_both_packages
@each_rule
@pytest.mark.parametrize("tokens", [0, -4, 2.5, None])
def test_tokens_per_frame_is_a_positive_integer(package, rule, tokens):
    with pytest.raises(ValueError, match=rf"^tokens_per_frame is {tokens}.*positive integer"):
        make_frames(1).apply(rule, tokens, package)
