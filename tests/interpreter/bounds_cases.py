"""Kernels with and without faults. test_bounds.py runs these in a process of their own, with the check on."""

import itertools
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernlane.testing.bounds.findings import BoundsError, take_findings
from kernlane.testing.bounds.operands import Operand


def finding(kernel, grid, *args, **kwargs):
    with pytest.raises(BoundsError) as caught:
        kernel[grid](*args, **kwargs)
    assert take_findings() == [str(caught.value)]
    return str(caught.value)


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return next(f"bounds_cases.py:{n}" for n, line in enumerate(lines, 1) if line.strip().startswith(text))


@triton.jit
def fetch(source, at, mask):
    return tl.load(source + at, mask)


@triton.jit
def copy(source, target, count, first=0, step=1):
    lanes = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(target + lanes, fetch(source, first + lanes * step, lanes < count), lanes < count)


def test_a_finding_names_kernel_line_argument_program_and_index():
    message = finding(copy, (2,), torch.ones(6), torch.ones(8), 7)
    assert message.startswith("bounds: out of bounds in copy at ")
    assert f"{line_of('return tl.load(source + at')}: program (1, 0, 0) loads source[6]\n" in message
    assert message.count("called from") == 1
    assert f"{line_of('tl.store(target + lanes')}: tl.store(target" in message
    assert "source has shape (6,)" in message
    assert "1 of 3 unmasked lanes" in message


def test_masked_lanes_may_point_anywhere():
    source, target = torch.arange(6.0), torch.zeros(6)
    copy[(2,)](source, target, 6)
    assert torch.equal(source, target)


def test_a_bad_store_harms_nothing():
    memory = torch.zeros(8)
    assert "stores to target[3]" in finding(copy, (1,), torch.ones(4), target=memory[:3], count=4)
    assert not memory.any()


@pytest.mark.parametrize("first", [-1, 2**40, -(2**48), 2**60])
def test_an_offset_that_would_crash_is_a_finding(first):
    assert "out of bounds" in finding(copy, (1,), torch.ones(4), torch.ones(4), 4, first)


def test_an_empty_tensor_has_no_element():
    copy[(1,)](torch.ones(0), torch.ones(4), 0)
    assert "loads source[0]" in finding(copy, (1,), torch.ones(0), torch.ones(4), 1)


def test_landing_in_another_argument_is_no_excuse():
    memory = torch.ones(8)
    assert "loads source[4]" in finding(copy, (1,), memory[:4], memory[4:], 4, 1)


def test_the_gaps_of_a_view_are_not_its_own():
    columns = torch.ones(4, 8)[:, 2:5]
    copy[(1,)](columns, torch.ones(4), 4, 2, 8)
    assert "loads source[0, 3]" in finding(copy, (1,), columns, torch.ones(4), 4)
    assert "loads source[0] + 1" in finding(copy, (1,), torch.ones(8)[::2], torch.ones(4), 4)


def test_any_layout_holds_exactly_its_elements():
    draw = random.Random(0)
    for _ in range(2000):
        shape = [draw.choice([0, 1, 2, 2, 3, 3, 4, 5]) for _ in range(draw.randrange(5))]
        strides = [draw.choice([0, 1, 1, 2, 3, 4, 5, 6, 8, 12, 20]) for _ in shape]
        operand = Operand.of("x", torch.empty(400, dtype=torch.int16).as_strided(shape, strides, 3))
        elements = {int(np.dot(index, strides)) for index in itertools.product(*map(range, shape))}
        offsets = np.arange(-30, 360)
        assert set(offsets[operand.holds(2 * offsets, 2)]) == elements, (shape, strides)


class Pair(NamedTuple):
    short: torch.Tensor
    long: torch.Tensor


@triton.jit
def choose(pair, split):
    lanes = tl.arange(0, 8)[:, None]
    tl.load(tl.where(lanes < split, pair.short + lanes, pair.long + lanes).T)


def test_each_lane_answers_to_its_own_tensor():
    pair = Pair(torch.ones(4), torch.ones(8))
    choose[(1,)](pair, 4)
    assert "loads pair.short[4]" in finding(choose, (1,), pair, 5)


@triton.jit
def as_words(source, skipped, count):
    lanes = tl.arange(0, 4)
    tl.load((source + skipped).to(tl.pointer_type(tl.int32)) + lanes, lanes < count)


def test_a_cast_pointer_is_checked_by_the_byte():
    halves = torch.ones(7, dtype=torch.float16)
    as_words[(1,)](triton.reinterpret(halves, tl.int16), 0, 3)
    assert "loads source[6]" in finding(as_words, (1,), triton.reinterpret(halves, tl.int16), 0, 4)
    assert "misaligned" in finding(as_words, (1,), halves, 1, 2)


@triton.jit
def through_table(table, own, addresses, count):
    lanes = tl.arange(0, 8)
    tl.load(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + lanes, lanes < count)
    tl.store(addresses + tl.program_id(0), own.to(tl.int64))


def test_a_pointer_from_an_integer_stays_in_its_storage():
    tensors, addresses = [torch.ones(8), torch.ones(5)], torch.zeros(2, dtype=torch.int64)
    table = torch.tensor([each.data_ptr() for each in tensors])
    through_table[(2,)](table, table, addresses, 5)
    assert addresses.tolist() == [table.data_ptr()] * 2
    assert "program (1, 0, 0) loads" in finding(through_table, (2,), table, table, addresses, 6)


@triton.jit
def in_blocks(x, rows, CHECKED: tl.constexpr, STORES: tl.constexpr):
    block = tl.advance(tl.make_block_ptr(x, (rows, 4), (4, 1), (0, 0), (4, 4), (1, 0)), (4, 0))
    if STORES:
        tl.store(block, tl.zeros((4, 4), tl.float32), boundary_check=CHECKED)
    else:
        tl.load(block, boundary_check=CHECKED)


@pytest.mark.filterwarnings("ignore:.*make_block_ptr")
@pytest.mark.parametrize("stores", [False, True])
def test_block_pointers(stores):
    x = torch.ones(6, 4)
    in_blocks[(1,)](x, 6, (0,), stores)
    assert "x[6, 0]" in finding(in_blocks, (1,), x, 6, (1,), stores)
    assert "x[6, 0]" in finding(in_blocks, (1,), x, 7, (0,), stores)


@triton.jit
def described_here(x, rows):
    tl.make_tensor_descriptor(x, [rows, 4], [4, 1], [4, 4]).store([4, 0], tl.zeros((4, 4), tl.float32))


@triton.jit
def described_before(x):
    x.load([4, 0])


def test_tensor_descriptors():
    x = torch.ones(6, 4)
    described_here[(1,)](x, 6)
    described_before[(1,)](TensorDescriptor.from_tensor(x, [4, 4]))
    assert "stores to x[6, 0]" in finding(described_here, (1,), x, 7)
    assert "loads x[6, 0]" in finding(described_before, (1,), TensorDescriptor(x, [7, 4], [4, 1], [4, 4]))
    assert "race" in finding(described_here, (2,), x, 6)


@triton.jit
def touch(at, HOW: tl.constexpr):
    if HOW == "load":
        tl.load(at)
    elif HOW == "store":
        tl.store(at, 1)
    elif HOW == "add":
        tl.atomic_add(at, 1)
    elif HOW == "swap":
        tl.atomic_cas(at, 0, 1)
    elif HOW == "update":
        tl.store(at + 0, tl.load(at) + 1)
    elif HOW == "allowed":
        # kernlane: allow race
        tl.store(at, 2)


@triton.jit
def in_turn(a, b, at, FIRST: tl.constexpr, SECOND: tl.constexpr):
    if tl.program_id(1) == 0:
        touch(a + at, FIRST)
    else:
        touch(b + at, SECOND)


WAYS = ("load", "store", "add", "swap", "update")


@pytest.mark.parametrize("how", WAYS)
def test_every_kind_of_access_is_checked(how):
    x = torch.zeros(4, dtype=torch.int32)
    assert " a[4]" in finding(in_turn, (1, 1), x, x, 4, how, how)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(WAYS, WAYS)))
def test_two_programs_may_share_an_element_only_to_load_it_or_through_atomics(first, second):
    x = torch.zeros(4, dtype=torch.int32)
    in_turn[(1, 2)](x, x[1:], 1, first, second)
    if {first, second} in ({"load"}, {"add"}, {"swap"}, {"add", "swap"}):
        in_turn[(1, 2)](x[1:], x[1:], 1, first, second)
    else:
        assert "race in in_turn" in finding(in_turn, (1, 2), x[1:], x[1:], 1, first, second)


def test_a_race_names_both_sides():
    x = torch.zeros(4, dtype=torch.int32)
    message = finding(in_turn, (1, 2), x, x, 3, "load", "store")
    assert f"{line_of('tl.store(at, 1)')}: program (0, 1, 0) stores to b[3]" in message
    assert "program (0, 0, 0) loads the same element at " in message
    assert message.endswith(f"{line_of('tl.load(at)')}: tl.load(at)")


@pytest.mark.parametrize("order", [1, -1])
def test_views_of_different_widths_race_where_they_overlap(order):
    words = torch.zeros(4, dtype=torch.int32)
    in_turn[(1, 2)](*[words, words.view(torch.int8)[4:]][::order], 0, "store", "store")
    overlapping = [words, words.view(torch.int8)[3:]][::order]
    assert "race" in finding(in_turn, (1, 2), *overlapping, 0, "store", "store")


def test_a_comment_on_either_side_allows_a_race():
    x = torch.zeros(4, dtype=torch.int32)
    in_turn[(1, 2)](x, x, 0, "allowed", "store")
    in_turn[(1, 2)](x, x, 0, "load", "allowed")
    assert "out of bounds" in finding(in_turn, (1, 2), x, x, 4, "allowed", "allowed")


@pytest.mark.allow_races("a")
def test_a_marker_allows_races_on_the_arguments_that_it_names():
    x = torch.zeros(4, dtype=torch.int32)
    in_turn[(1, 2)](x, x, 0, "store", "store")
    assert "race" in finding(in_turn, (1, 3), x, x, 0, "store", "store")


@triton.jit
def far(x, stride, count, HOW: tl.constexpr):
    """Row 4 wraps to offset 0, so nothing but the overflow gives it away."""
    rows = tl.arange(0, 8)
    product = rows * stride
    if HOW == "late cast":
        offsets = product.to(tl.int64)
    elif HOW == "narrowed":
        offsets = (rows.to(tl.int64) * stride).to(tl.int32)
    elif HOW == "shifted":
        offsets = rows << 30
    elif HOW == "moved":
        pairs = tl.trans(tl.broadcast_to(product[None, :], (2, 8)))
        offsets, _ = tl.split(tl.where(pairs == 0, pairs // 2, 0))
    elif HOW == "not chosen":
        offsets = tl.where(rows < 1, product, 0)
    elif HOW == "hashed":
        offsets = product & 3
    elif HOW == "allowed":
        offsets = rows * stride  # kernlane: allow overflow
    tl.load(x + offsets, (rows % 4 == 0) & (rows < count))


@pytest.mark.parametrize("how", ["late cast", "narrowed", "shifted", "moved"])
def test_an_overflow_counts_once_it_reaches_a_live_address(how):
    far[(1,)](torch.ones(4), 2**30, 4, how)
    message = finding(far, (1,), torch.ones(4), 2**30, 5, how)
    assert "overflow in an address in far" in message
    assert "4294967296 does not fit in int32, and became 0" in message
    assert (line_of("product = rows") in message) == (how in ("late cast", "moved"))


@pytest.mark.parametrize("how", ["not chosen", "hashed", "allowed"])
def test_an_overflow_may_be_meant(how):
    far[(1,)](torch.ones(4), 2**30, 8, how)


@triton.jit
def far_block(x, stride):
    start = x + tl.program_id(0) * 4 * stride
    tl.make_tensor_descriptor(start, [4, 4], [4, 1], [4, 4]).load([0, 0])


def test_an_overflow_in_a_blocks_base():
    assert "program (1, 0, 0)" in finding(far_block, (2,), torch.ones(4, 4), 2**30)


@triton.jit
def shuffle(x):
    tl.load(x + tl.randint(7, tl.arange(0, 8)).to(tl.uint32) % 4)


def test_tritons_random_numbers_may_choose_an_address():
    shuffle[(2,)](torch.ones(4))


def test_a_kernels_other_errors_are_left_as_they_are():
    with pytest.raises(triton.TritonError, match="offsets"):
        far[(1,)](torch.ones(4), 1, 1, "no such way")
