"""Whatever a `replayable` operator does beside its launches, each call gives what its Python would."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from kernel_calls import DEVICE
from launch_probes import replays
from triton.tools.tensor_descriptor import TensorDescriptor

from kernlane_kernels._common.runtime import replay
from kernlane_kernels._common.runtime.replay import allocate, launch, replayable


@triton.jit(do_not_specialize=["shift"])
def add_kernel(x_ptr, y_ptr, shift, SIZE: tl.constexpr = 4):
    at = tl.arange(0, SIZE)
    tl.store(y_ptr + at, tl.load(x_ptr + at) + shift)


@triton.jit
def add_pair_kernel(pair, y_ptr):
    at = tl.arange(0, 4)
    tl.store(y_ptr + at, tl.load(y_ptr + at) + tl.load(pair[1] + at))


@triton.jit
def add_described_kernel(x, y_ptr):
    tl.store(y_ptr + tl.arange(0, 4), x.load([0]) + 1)


class Named(NamedTuple):
    y: torch.Tensor


def add(x, shift=1.0):
    y = allocate(x)
    launch(add_kernel, 1, x, y, shift)
    return y


@replayable
def add_in_place(x):
    launch(add_kernel, 1, x, x, 1.0)


def by_name(x):
    y = allocate(x, (4,), zeroed=True)
    launch(add_kernel, 1, shift=2.0, y_ptr=y, x_ptr=x, num_warps=1)
    return y


def nested(x):
    y = add(x)
    add_in_place(y)
    return y


def through_views(x):
    y = allocate(x)
    launch(add_kernel, 1, x.view(1, 4).split(1)[0], y.reshape(2, 2), 1.0)
    return y, None, x


def described(x):
    y = allocate(x)
    launch(add_described_kernel, 1, TensorDescriptor.from_tensor(x, [4]), y)
    return y


def filled_first(x):
    y = allocate(x).fill_(7)
    launch(add_kernel, 1, x, y, 1.0, SIZE=2)
    return y


def as_integers(x):
    y = allocate(x)
    launch(add_kernel, 1, x.view(torch.int32), y, 1.0)
    return y


def second_half(x):
    y = add(x)
    launch(add_kernel, 1, x[2:], y, 5.0, SIZE=2)
    return y


def two_in_a_tuple(x):
    y = add(x)
    launch(add_pair_kernel, 1, (y, x), y)
    return y


REPLAYED = [add, by_name, nested, through_views, described]
NOT_REPLAYED = {
    "in place after": lambda x: add(x).mul_(2),
    "in place before": lambda x: add(x.mul_(2)),
    "out=": lambda x: torch.neg(x, out=add(x)),
    "input written after": lambda x: (add(x), x.zero_()),
    "reshaped in place": lambda x: add(x).unsqueeze_(0),
    "view": lambda x: add(x).view(2, 2),
    "slice": lambda x: add(x)[1:],
    "sum": lambda x: add(x).sum(0),
    "computed input": lambda x: add(x * 2),
    "item": lambda x: add(x, x[0].item()),
    "tolist": lambda x: add(x, x.tolist()[0]),
    "numpy": lambda x: add(x, float(x.cpu().numpy()[0])),
    "copy read on the host": lambda x: add(x, x.to(torch.float64).tolist()[0]),
    "branch on data": lambda x: add(x, 1.0 if x[0] > 15 else 2.0),
    "number": lambda x: (add(x), len(x)),
    "list": lambda x: [add(x)],
    "named tuple": lambda x: Named(add(x)),
    "no launch": lambda x: x.add_(1),
    **{f.__name__: f for f in (filled_first, as_integers, second_half, two_in_a_tuple)},
}

in_both_modes = pytest.mark.parametrize("inference", [False, True], ids=["plain", "inference mode"])


def count_replays(operator, inference):
    """Make three calls on new values, each of which must equal the undecorated operator's."""
    decorated = replayable(operator)
    with torch.inference_mode(inference), pytest.MonkeyPatch.context() as patch, replays() as replayed:
        for first in (10.0, 20.0, 30.0):
            x, twin = (torch.arange(first, first + 4, device=DEVICE) for _ in range(2))
            patch.setattr(replay, "ENABLED", False)
            expected = operator(twin)
            patch.undo()
            result = decorated(x)
            assert type(result) is type(expected)
            torch.testing.assert_close((result, x), (expected, twin), rtol=0, atol=0)
    return len(replayed)


@in_both_modes
@pytest.mark.parametrize("operator", REPLAYED)
def test_allocations_launches_and_views_are_replayed(operator, inference):
    assert count_replays(operator, inference) == 2


@in_both_modes
@pytest.mark.parametrize("name", NOT_REPLAYED)
def test_any_other_work_is_done_on_every_call(name, inference):
    assert count_replays(NOT_REPLAYED[name], inference) == 0


def test_each_shape_is_watched():
    operator = replayable(lambda x: add(x) if x.ndim == 1 else add(x).mul_(2))
    for shape, expected in [((4,), 1), ((2, 2), 2)] * 2:
        assert operator(torch.zeros(shape, device=DEVICE)).flatten().tolist() == [expected] * 4


def test_a_launch_that_lacks_an_argument_names_it_and_leaves_nothing_watching():
    x = torch.zeros(4, device=DEVICE)
    with pytest.raises(TypeError, match="add_kernel lacks the argument 'shift'"):
        replayable(lambda x: launch(add_kernel, 1, x, x))(x)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_the_switch_turns_replay_off(monkeypatch):
    monkeypatch.setenv("KERNLANE_REPLAY", "0")
    monkeypatch.setattr(replay, "ENABLED", replay.is_enabled())  # as on import
    operator, x = replayable(add), torch.zeros(4, device=DEVICE)
    with replays() as replayed:
        assert [operator(x).tolist() for _ in range(2)] == [[1] * 4] * 2
    assert replayed == []


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("KERNLANE_REPLAY", "of")
    with pytest.raises(ValueError, match="KERNLANE_REPLAY is 'of'; expected 0"):
        replay.is_enabled()
