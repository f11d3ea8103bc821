"""NSA's Hopper kernel: on such a card itself, and in a simulation of Gluon where there is no GPU.

On a card, it also serves most of the other NSA tests.
"""

import gluon_simulator
import pytest
import torch
from kernel_calls import ON_GPU
from launch_probes import same_bits
from nsa_calls import assert_right, make_decode, make_packed, make_selection
from odd_tensors import needs_address_space, untouched

from kernlane import assert_matches
from kernlane_kernels._common.runtime import replay
from kernlane_kernels.nsa import _settings

SMALL = {"heads": (16, 1), "size": 16, "block_size": 16}


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    if not ON_GPU:
        from kernlane_kernels.nsa import _kernel_hopper, _tma

        monkeypatch.setattr(replay, "ENABLED", False)
        monkeypatch.setattr(_settings, "has_hopper_gluon", lambda device: True)
        monkeypatch.setattr(_settings, "multiprocessors", lambda device: 1)
        monkeypatch.setattr(_tma, "blocks_of", gluon_simulator.blocks_of)
        gluon_simulator.simulate(monkeypatch, _settings.__package__, "_kernel_hopper")
        kernel = gluon_simulator.WarpByWarp(_kernel_hopper.hopper_attention_kernel)
        monkeypatch.setattr(_kernel_hopper, "hopper_attention_kernel", kernel)


def last_rows(queries, keys, **sizes):
    """Lists long enough to go round the ring, in a tile that is not split."""
    return make_decode(queries, keys, batch=2, **SMALL | sizes)


@pytest.mark.parametrize("heads", [(16, 1), (1, 1), (20, 1)], ids=str)
def test_tokens_that_share_a_tile_and_few_blocks(heads):
    assert_right(last_rows(6, 131, heads=heads, entries=4))


def test_tokens_that_share_every_block():
    assert_right(last_rows(4, 98).with_lists(range(7)))


def test_tokens_that_choose_only_their_own_block():
    assert_right(last_rows(4, 40).with_lists([2]))


def test_each_of_64_tokens_has_its_own_block():
    call = last_rows(64, 64 + 64 * 16 if ON_GPU else 64 + 4 * 16, heads=(1, 1))
    assert_right(call.with_lists(torch.arange(64)[:, None] % (call.k.shape[2] // 16 - 4)))


def test_a_head_size_that_is_no_power_of_two_and_rows_with_no_block():
    call = make_selection(9, **SMALL | {"size": 24})
    call.block_idx[:, :, 4:8] = -1
    assert_right(call)


@pytest.mark.parametrize("keys", [128 + 10, 128 + 64, 128 + 65])
def test_a_block_of_two_steps_that_the_sequence_ends_in(keys):
    call, offsets = make_packed([(0, 70), (2, keys), (4, 4), (1, 1)], **SMALL | {"block_size": 128})
    call = call.with_lists([1, 0])
    call.block_idx[:, :, 2:6] = -1
    for tensor in (call.k, call.v):
        tensor[:, :, 70 + keys : 74 + keys] = torch.nan
    assert_right(call, **offsets)


def test_a_split_list(monkeypatch):
    monkeypatch.setattr(_settings, "multiprocessors", lambda device: 2)
    assert_right(make_decode(1, 150, **SMALL).with_lists(range(10)))


def test_sums_keep_more_than_the_range_of_fp16():
    call = last_rows(4, 70).with_lists([[0, 1, 2], [1, 2, 3], [0, 2, 3], [0, 1, 3]])
    assert_matches(call.but(v=call.v * 2**20).run()[0], call.expected()[0] * 2**20)


@needs_address_space(gib=9)
def test_a_querys_channels_past_32_bits():
    call = make_selection(2, **SMALL)
    far = untouched(2**32, torch.bfloat16).as_strided(call.q.shape, (32, 2, 1, 2**28)).copy_(call.q)
    assert same_bits(call.but(q=far).with_lists([0]).run(), call.with_lists([0]).run())
