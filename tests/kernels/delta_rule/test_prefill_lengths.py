"""A server's prefill has a new length at almost every call, so one record must serve them all."""

import gc
import weakref

import pytest
import torch
from kernel_calls import FEW_HEADS, ON_GPU, make_call
from kernel_checks import assert_right
from kernel_operators import GDN_PREFILL, KDA_BOUNDED, KDA_EXTEND, KDA_FUNCTIONAL, each
from launch_probes import replays

from kernlane_kernels._common.runtime import replay


@pytest.fixture(autouse=True)
def _nothing_recorded_yet(monkeypatch):
    monkeypatch.setattr(replay, "RECORDS", {})


def is_replayed(call):
    with replays() as replayed:
        assert_right(call)
    return bool(replayed)


@each([KDA_BOUNDED, KDA_EXTEND, KDA_FUNCTIONAL, GDN_PREFILL])
def test_longer_and_shorter_calls_are_replayed(operator):
    calls = [make_call(operator, lengths, **FEW_HEADS) for lengths in ([3, 2], [1, 35], [2, 0])]
    assert [*map(is_replayed, calls)] == [False, True, True]


def test_a_dense_batch_is_replayed_at_a_new_length():
    calls = [make_call(GDN_PREFILL, [length] * 2, **FEW_HEADS).dense() for length in (3, 33)]
    assert [*map(is_replayed, calls)] == [False, True]


def test_a_batch_cut_from_a_longer_one_keeps_its_own_stride():
    whole = make_call(GDN_PREFILL, [8, 8], **FEW_HEADS).dense()
    for length in (8, 3, 5):
        cut = {role: whole.arguments()[role][:, :length] for role in whole.per_token()}
        copies = {role: tensor.contiguous() for role, tensor in cut.items()}
        results = [whole.but(pool=whole["pool"].clone()).launch(**tensors) for tensors in (cut, copies)]
        assert torch.equal(results[0].output, results[1].output)


def test_each_way_to_launch_gets_a_record_of_its_own():
    """The long ones are cut into three and four segments."""
    segment = 512 if ON_GPU else 96
    calls = [make_call(GDN_PREFILL, [length], **FEW_HEADS) for length in (5, 3 * segment, 4 * segment + 1, 9)]
    assert [*map(is_replayed, calls)] == [False, False, True, True]


@pytest.mark.parametrize("role", ["k", "v", "g", "beta"])
def test_a_tensor_that_keeps_the_recorded_length_is_refused(role):
    first = make_call(GDN_PREFILL, [3], **FEW_HEADS)
    first.launch()
    with pytest.raises(ValueError, match=f"{role} has shape"):
        make_call(GDN_PREFILL, [4], **FEW_HEADS).but(**{role: first[role]}).launch()


def test_one_tensor_as_q_and_k_neither_ties_them_nor_prevents_later_records():
    first, *later = (make_call(GDN_PREFILL, [length], **FEW_HEADS) for length in (2, 3, 4))
    q = first.arguments()["q"]
    first.launch(q=q, k=q)
    assert [*map(is_replayed, later)] == [False, True]


def test_a_plan_keeps_no_tensor_alive():
    call = make_call(KDA_BOUNDED, [2], **FEW_HEADS)
    arguments = call.arguments()
    call.launch(**arguments)
    tensors = [weakref.ref(value) for value in arguments.values() if isinstance(value, torch.Tensor)]
    del call, arguments
    gc.collect()
    assert replay.RECORDS
    assert not any(tensor() is not None for tensor in tensors)
