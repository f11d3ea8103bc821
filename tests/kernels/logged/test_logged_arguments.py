"""A wrong argument is refused by name, before anything is written."""

import pytest
import torch
from kernel_calls import FEW_HEADS, indices
from logged_calls import GDN, KDA, make_flush, make_logged_step
from operator_table import assert_same_outcome, copied, tensors_in

from kernlane_kernels import decode_log, flush_decode_log, logged_recurrent_kda

WRONG_IN_BOTH = {
    "no log": (lambda call: {"log": None}, "log is NoneType; expected the four tensors"),
    "another pool's log": (lambda call: {"log": decode_log(call["pool"][:1])}, r"log\.keys has shape"),
    "another dtype's log": (
        lambda call: {"log": decode_log(call["pool"].bfloat16())},
        r"log\.keys has shape",
    ),
    "scattered log": (
        lambda call: {"log": call["log"]._replace(keys=call["log"].keys.mT.contiguous().mT)},
        r"log\.keys has strides .* each slot to be contiguous",
    ),
    "pool dtype": (lambda call: {"pool": call["pool"].double()}, "pool has dtype torch.float64"),
    "a slot for each draft": (
        lambda call: {"ssm_state_indices": indices([[0, 1], [2, 3]])},
        r"ssm_state_indices has shape \[2, 2\]",
    ),
    "accepted": (lambda call: {"num_accepted_tokens": indices([1])}, r"num_accepted_tokens has shape \[1\]"),
}
WRONG_IN_A_STEP = {
    "GDN's log": (lambda call: {"log": decode_log(call["pool"], False)}, r"log\.gates .* channel_gate=True"),
    "GDN's gate": (lambda call: {"g": make_logged_step(GDN, [9, 1], **FEW_HEADS)["g"]}, "g has shape"),
    "long and dense": (lambda call: {"cu_seqlens": None}, "q has 10 tokens for each request; .* at most 8"),
    "long and packed": (lambda call: {"validate_data": True}, "cu_seqlens .* 9 .* 8"),
    "one slot twice": (
        lambda call: {"ssm_state_indices": indices([1, 1]), "validate_data": True},
        "ssm_state_indices",
    ),
    "rising gate": (lambda call: {"g": -call["g"], "validate_data": True}, "^g "),
    "no rate": (lambda call: {"compute_gate": True}, "a_log is None"),
    "out": (lambda call: {"out": torch.empty_like(call["beta"])}, "out has shape"),
}


def assert_refused(function, call, change, message):
    before = tensors_in(copied(call))
    with pytest.raises(ValueError, match=message):
        function(**call | change(call))
    assert_same_outcome(tensors_in(call), before)


@pytest.mark.parametrize("fault", WRONG_IN_BOTH | WRONG_IN_A_STEP)
def test_a_wrong_step(fault):
    step = make_logged_step(KDA, [9, 1], **FEW_HEADS)
    assert_refused(logged_recurrent_kda, step, *(WRONG_IN_BOTH | WRONG_IN_A_STEP)[fault])


@pytest.mark.parametrize("fault", WRONG_IN_BOTH)
def test_a_wrong_flush(fault):
    assert_refused(flush_decode_log, make_flush(2, **FEW_HEADS), *WRONG_IN_BOTH[fault])


def test_a_pool_that_can_have_no_log():
    with pytest.raises(
        ValueError, match=r"pool has shape \[5, \d, 8, \d+\]; expected V and K from 16 to 256"
    ):
        decode_log(make_flush(2)["pool"][:, :, :8])
