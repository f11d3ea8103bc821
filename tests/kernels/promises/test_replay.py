"""A repeated call is replayed from a record of the first. Nothing but layouts may carry over from it."""

import gc
import weakref

import pytest
import torch
from kernel_calls import indices, make_call
from kernel_checks import assert_right
from kernel_operators import CONV_UPDATE, KDA_DECODE, KDA_EXTEND, OPERATORS, each
from launch_probes import replays


@each(OPERATORS)
def test_a_repeat_reads_its_own_lengths(operator):
    make_call(operator, [2, 1]).run()
    with replays() as replayed:
        assert_right(make_call(operator, [1, 2]))
    assert len(replayed) == 1


@pytest.mark.parametrize("container", [list, torch.tensor], ids=["list", "tensor"])
def test_lengths_on_the_host_do_not_prevent_a_repeat(container):
    for lengths in ([2, 1], [1, 2]):
        with replays() as replayed:
            assert_right(make_call(KDA_EXTEND, lengths).but(extend_seq_lens_cpu=container(lengths)))
    assert len(replayed) == 1


def test_a_first_call_with_one_tensor_as_q_and_k_does_not_tie_them():
    first, second = (make_call(KDA_DECODE, [5]) for _ in range(2))
    assert_right(first.but(k=first["q"]))
    assert_right(second)


def test_a_scale_given_as_a_tensor_is_read_each_time():
    call = make_call(KDA_DECODE, [1])
    half, whole = (call.but(scale=torch.tensor(scale)).run().output for scale in (0.5, 1.0))
    assert half.any()
    assert torch.equal(2 * half, whole)


def test_a_gate_bias_that_has_to_be_copied_is_copied_each_time():
    for _ in range(2):
        call = make_call(KDA_DECODE, [1])
        assert_right(call.but(g_bias=call["g_bias"].view(8, -1).T.contiguous().T))


def test_a_repeat_still_checks_data_and_grad():
    call = make_call(CONV_UPDATE, [1, 1])
    call.launch(validate_data=True)
    with pytest.raises(ValueError, match="conv_state_indices"):
        call.but(slots=indices([1, 1])).launch(validate_data=True)

    call["weight"].requires_grad_()
    with torch.no_grad():
        call.launch()
    with pytest.raises(ValueError, match="requires grad"):
        call.launch()


def test_a_record_keeps_no_tensor_alive():
    call = make_call(CONV_UPDATE, [1] * 7)
    call.launch()
    pool = weakref.ref(call["pool"])
    del call
    gc.collect()
    assert pool() is None
