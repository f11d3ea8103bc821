"""The one-launch decode step equals the convolution's update followed by the recurrent step."""

import random

import pytest
import torch
from conv_kda_calls import POOLS, assert_as_two_calls, assert_close, make_step, run
from kernel_calls import ON_GPU, indices, uniform
from kernel_checks import needs_gpu
from launch_probes import same_bits
from odd_tensors import needs_address_space, scattered, untouched

import kernlane_refs
from kernlane_kernels import fused_conv_recurrent_kda


def tensors(step):
    return {name: value for name, value in step.items() if isinstance(value, torch.Tensor)}


def random_step(seed):
    draw = random.Random(seed)
    dense, speculative = draw.random() < 0.3, seed % 2
    lengths = [draw.randint(1, 2)] * 2 if dense else [draw.randint(1, 3), draw.randint(0, 1)]
    step = make_step(
        lengths,
        [draw.randint(0, 4) for _ in lengths] if speculative else None,
        dense=dense,
        heads=(1, 1, draw.choice([16, 24, 128, 256]), draw.choice([16, 20, 128 if ON_GPU else 32])),
        width=2 + seed % 6,
        dtype=[torch.bfloat16, torch.float16, torch.float32][seed % 3],
        pool_dtype=draw.choice([torch.float32, torch.bfloat16, torch.float16]),
    )
    changes = [
        {"bias": None},
        {"activation": None},
        {"scale": 0.3},
        {"lower_bound": None},
        {"g_bias": None},
        {"use_qk_l2norm_in_kernel": False, "weight": step["weight"] / 16, "bias": None},
        {"sigmoid_beta": False, "beta": uniform(0, 1, *step["beta"].shape)},
        {"compute_gate": False, "g": uniform(-1, 0, *step["g"].shape)},
        {"conv_state": step["conv_state"].float().contiguous()},
        {"ssm_state_indices": step["ssm_state_indices"].long()},
    ]
    for change in (changes[seed % len(changes)], *draw.sample(changes, 2)):
        step |= change
    return step


@pytest.mark.parametrize("seed", range(30 if ON_GPU else 10))
def test_any_call_equals_the_two_calls(seed):
    assert_as_two_calls(random_step(seed))


@pytest.mark.parametrize("accepted", [None, [2]], ids=["plain", "speculative"])
def test_value_heads_that_share_q_and_k_all_see_the_old_window(accepted):
    """Two groups of two heads, or one head in two tiles, the second of them ragged."""
    size, many = (128, 200) if ON_GPU else (32, 40)
    assert_as_two_calls(make_step([1], accepted, heads=(2, 4, size, size)))
    assert_as_two_calls(make_step([2], accepted, heads=(1, 1, size, many)))


@pytest.mark.parametrize("dense", [False, True], ids=["packed", "dense"])
def test_the_reference_agrees(dense):
    step = make_step([2, 2], [3, 1], dense=dense, dtype=torch.float32) | {"scale": 0.3, "null_block_id": 7}
    assert_close(run(step), run(step, kernlane_refs.fused_conv_recurrent_kda))


def test_padding_is_never_used_as_an_address():
    step = make_step([1] * 5) | {"ssm_state_indices": indices([-1, 2, 0, 5, 2**32 + 1], torch.int64)}
    guarded = {name: step[name].clone() for name in POOLS}
    output = fused_conv_recurrent_kda(**step | {name: guarded[name][1:-1] for name in POOLS}, null_block_id=0)
    assert output[0].flatten(1).any(1).tolist() == [False, True, False, False, False]
    for name in POOLS:
        assert (guarded[name] != step[name]).flatten(1).any(1).nonzero().tolist() == [[3]]


def test_each_pool_has_its_own_padding():
    """The requests lack a convolution slot, a slot to start from, and one for their second token."""
    step = make_step([1, 1, 2], [2, 2, 1], columns=2)
    assert_as_two_calls(step | {"ssm_state_indices": indices([[-1, 1], [2, -1], [3, -1]])})


def test_rows_outside_all_sequences_are_zero_and_drafts_without_room_are_not_stored():
    step = make_step([5, 1], [2, 1], columns=2) | {"cu_seqlens": indices([1, 4, 4])}
    result = run(step)
    assert result[0][0].flatten(1).any(1).tolist() == [False, True, True, True, False, False]
    assert_as_two_calls(step, result)


@pytest.mark.parametrize("lengths", [[], [0]], ids=["no requests", "no tokens"])
def test_an_empty_batch_changes_nothing(lengths):
    step = make_step(lengths)
    output, *pools = run(step)
    assert output.shape[:2] == (1, 0)
    assert same_bits(pools, [step[name] for name in POOLS])


def test_without_indices_request_n_has_row_n_and_only_the_pools_and_out_are_written():
    step = make_step([1, 1], dense=True) | {"ssm_state_indices": None}
    before = {name: tensor.clone() for name, tensor in tensors(step).items()}
    out = torch.full((2, 1, *step["initial_state"].shape[1:3]), torch.nan).to(step["x"])
    assert fused_conv_recurrent_kda(**step, out=out) is out
    assert [name for name in before if not torch.equal(step[name], before[name])] == list(POOLS)
    assert_as_two_calls(step | before, (out, *(step[name] for name in POOLS)))


@pytest.mark.parametrize("dense", [False, True], ids=["packed", "dense"])
def test_any_strides(dense):
    step = make_step([2, 2], [2, 3], dense=dense)
    odd = {name: scattered(tensor, gap) for gap, (name, tensor) in enumerate(tensors(step).items(), start=2)}
    output = fused_conv_recurrent_kda(**step | odd)
    assert_as_two_calls(step, (output, *(odd[name] for name in POOLS)), exact=False)


@needs_address_space(gib=18)
def test_slots_and_tokens_two_billion_elements_in():
    step = make_step([3]) | {"ssm_state_indices": indices([2])}

    def spread(tensor, axis):
        strides = [2**30 if at == axis else stride for at, stride in enumerate(tensor.stride())]
        return untouched(2**31 + 2**20, tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    far = {name: spread(step[name], 0) for name in POOLS}
    output = fused_conv_recurrent_kda(**step | far | {"x": spread(step["x"], 1)})
    assert_as_two_calls(step, (output, *far.values()))


def assert_refused(step, blamed, **changes):
    step = step | changes
    pools = {name: tensor.clone() for name, tensor in tensors(step).items() if name in POOLS}
    with pytest.raises(ValueError, match=rf"\b({blamed})\b"):
        fused_conv_recurrent_kda(**step)
    assert all(tensor.is_meta or torch.equal(step[name], tensor) for name, tensor in pools.items())


def test_any_tensor_of_a_wrong_dtype_rank_device_or_length_or_with_grad():
    step = make_step([2, 1], [1, 1])
    step["out"] = step["x"].new_zeros(1, 3, *step["initial_state"].shape[1:3])
    for name, tensor in tensors(step).items():
        wrong = [tensor.double(), tensor.expand(2, 2, *tensor.shape), tensor.to("meta"), tensor.tolist()]
        if tensor.is_floating_point():
            wrong.append(tensor.clone().requires_grad_())
        if name not in ("conv_state", "initial_state", "weight", "cu_seqlens", "ssm_state_indices"):
            wrong.append(tensor[..., 1:])
        for value in wrong:
            assert_refused(step, name, **{name: value})


def test_sizes_and_options_that_do_not_fit():
    step, plain = make_step([3, 3], [1, 1], dense=True), make_step([1, 1]) | {"ssm_state_indices": None}
    for heads in [(1, 1, 15, 16), (1, 1, 16, 257), (1, 0, 16, 16)]:
        assert_refused(make_step([1], heads=heads), "initial_state")
    for heads in [(2, 3, 16, 16), (0, 1, 16, 16)]:
        assert_refused(make_step([1], heads=heads), "x")
    assert_refused(make_step([1], width=8), "weight")
    assert_refused(step, "x", cu_seqlens=indices([0, 3, 6]))
    assert_refused(step, "conv_state", conv_state=step["conv_state"][..., 1:])
    assert_refused(step, "ssm_state_indices", ssm_state_indices=step["ssm_state_indices"][:, 1:])
    assert_refused(step, "num_accepted_tokens", ssm_state_indices=None)
    for name in POOLS:
        assert_refused(plain, name, **{name: plain[name][:1]})
        assert_refused(plain, name, **{name: plain[name][:1].expand_as(plain[name])})
    options = {"activation": "relu", "scale": "auto", "lower_bound": 1, "a_log": None, "null_block_id": 1.5}
    for name, value in (options | {"sigmoid_beta": indices([1, 1])}).items():
        assert_refused(step, name, **{name: value})


def test_validation():
    step = make_step([2, 1], [2, 1]) | {"validate_data": True}
    assert_as_two_calls(step)
    narrow = {"conv_state": step["conv_state"][..., :3]}  # room for one draft
    assert_refused(step, "num_accepted_tokens", **narrow)
    assert_refused(step, "cu_seqlens", **narrow, num_accepted_tokens=indices([1, 1]))
    assert_refused(step, "cu_seqlens", cu_seqlens=indices([0, 3, 2]))
    assert_refused(step, "ssm_state_indices", ssm_state_indices=indices([[1, 2, 3], [4, 5, 1]]))
    assert_refused(step, "ssm_state_indices", conv_state=step["conv_state"][:1])
    assert_refused(step, "beta", sigmoid_beta=False, beta=step["beta"] + 9)


@needs_gpu
@pytest.mark.parametrize("requests", [1, 8])
@pytest.mark.parametrize("key_heads", [64, 16])
@pytest.mark.parametrize("speculative", [False, True], ids=["plain", "speculative"])
def test_no_window_is_overwritten_while_it_is_read(requests, key_heads, speculative):
    accepted = [2] * requests if speculative else None
    step = make_step([3 if speculative else 1] * requests, accepted, heads=(key_heads, 64, 128, 128))
    first = run(step)
    assert_as_two_calls(step, first)
    assert all(same_bits(run(step), first) for _ in range(199))
