"""The scan starts long requests first. No result may depend on that order, so it is read directly."""

import random

import pytest
import torch
import triton
import triton.language as tl
from kernel_calls import DEVICE, boundaries_of, indices

from kernlane_kernels._common.views import Vector
from kernlane_kernels.delta_rule._device_order import SORTED_TOGETHER, longest_first

GROUP = SORTED_TOGETHER.value


@triton.jit(do_not_specialize=["requests"])
def order_kernel(order_ptr, offsets, requests):
    turn = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, SORTED_TOGETHER)
    tl.store(order_ptr + turn, longest_first(offsets, turn, requests, (lanes[:, None], lanes[None, :])))


def order_of(offsets):
    order = torch.empty(len(offsets) - 1, dtype=torch.int64, device=DEVICE)
    order_kernel[(len(order),)](order, Vector.of(offsets), len(order))
    return order.tolist()


@pytest.mark.parametrize("requests", [1, 2, GROUP, GROUP + 3])
def test_neighbours_go_by_falling_length_and_equal_ones_keep_their_order(requests):
    lengths = random.Random(requests).choices([0, 1, 7, 4096], k=requests)
    assert order_of(boundaries_of(lengths)) == sorted(
        range(requests), key=lambda n: (n // GROUP, -lengths[n])
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_any_offsets_give_each_request_one_turn(dtype):
    limits = torch.iinfo(dtype)
    offsets = [5, limits.max, limits.min, 0, limits.max, -1, 2**27, 2**28, 3, 3]
    assert sorted(order_of(indices(offsets, dtype))) == list(range(len(offsets) - 1))
