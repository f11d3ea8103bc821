"""Allocating and launching, in a way that a call can be repeated without its Python.

Checking arguments and binding them to a Triton kernel takes longer than many kernels run. But all of that
depends only on the tensors' layouts and the other arguments, and a model repeats those in every layer.
So the first call is recorded, and the next ones allocate and launch straight from the record.

A record holds only what went through `allocate` and `launch`. A call that did anything else to tensor data is
not recorded, so it stays right, and runs its Python each time. `KERNLANE_REPLAY=0` does that for all calls.
"""

import inspect
import os
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache, partial, wraps
from itertools import starmap
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from ..hardware import INTERPRETING, launching_on
from . import watch
from .descriptions import describe, describe_at_any_length
from .records import Count, Plan, Record, Recorder

MOST_RECORDS = 2048  # a server meets ever new shapes
RECENT_LENGTHS = 16  # whose plans are kept

P = ParamSpec("P")
R = TypeVar("R")
Counts = TypeVar("Counts", bound=tuple[int, ...])


def is_enabled() -> bool:
    value = os.environ.get("KERNLANE_REPLAY") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"KERNLANE_REPLAY is {value!r}; expected 0 (off) or 1 (on)")
    return value == "1" and watch.AVAILABLE


ENABLED = is_enabled()


class RecordsByPlan(NamedTuple):
    """The records of calls that differ only in their length, by the choices that it leads to."""

    plan: Plan
    records: dict[Hashable, Record]


RECORDS: dict[Hashable, Record | RecordsByPlan | None] = {}
"""By the description of a call. None marks one that cannot be replayed."""

_UNSEEN = object()
_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def replayable(operator: Callable[P, R]) -> Callable[P, R]:
    """Repeat calls from a record. What the operator does must follow from its arguments alone."""

    @wraps(operator)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # An operator that another one calls is a part of that one's record.
        if not ENABLED or kwargs.get("validate_data") or _recorder.get():
            return operator(*args, **kwargs)
        arguments = (*args, *kwargs.values())
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        key = (operator, *map(describe, arguments), tuple(kwargs), torch.is_grad_enabled())
        record = RECORDS.get(key, _UNSEEN)
        if isinstance(record, Record):
            return record.replay(tensors, ())  # type: ignore[no-any-return]
        if record is None:
            return operator(*args, **kwargs)
        recorder = Recorder(tensors, at_any_length=False)
        result = _run_recorded(recorder, partial(operator, *args, **kwargs))
        RECORDS[key] = recorder.record(result)
        return result

    return call


def replayable_at_any_length(*per_token: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """As `replayable`, but one record serves every length of the [batch, length, ...] tensors named here.

    The operator's first parameter must be one of them. Whatever else depends on the length, the operator
    must take from `follow_length`, or from those tensors as `describe_at_any_length` sees them.
    """

    def decorate(operator: Callable[P, R]) -> Callable[P, R]:
        names, varying = tuple(inspect.signature(operator).parameters), frozenset(per_token)

        @wraps(operator)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            first: Any = args[0] if args else kwargs.get(names[0])
            has_length = isinstance(first, torch.Tensor) and first.ndim > 1
            if not (ENABLED and has_length) or kwargs.get("validate_data") or _recorder.get():
                return operator(*args, **kwargs)
            length = first.shape[1]
            arguments, given = (*args, *kwargs.values()), (*names[: len(args)], *kwargs)
            tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            descriptions = [
                describe_at_any_length(argument, length) if name in varying else describe(argument)
                for name, argument in zip(given, arguments, strict=False)
            ]
            # Torch lays out an axis of 0 or 1 by rules of its own, and Triton widens an integer from 2³¹ on.
            kind = min(length, 2), length >> 31
            key = (operator, *descriptions, len(args), given, kind, torch.is_grad_enabled())
            known = RECORDS.get(key)
            if isinstance(known, RecordsByPlan):
                choices, counts = known.plan(length)
                if record := known.records.get(choices):
                    return record.replay(tensors, counts)  # type: ignore[no-any-return]
            recorder = Recorder(tensors, at_any_length=True)
            result = _run_recorded(recorder, partial(operator, *args, **kwargs))
            # A failure is not kept, or one warm-up with the same tensor as q and k would slow all lengths.
            if recorder.plan and (record := recorder.record(result)):
                if not isinstance(known, RecordsByPlan):
                    known = RECORDS[key] = RecordsByPlan(lru_cache(RECENT_LENGTHS)(recorder.plan), {})
                known.records[known.plan(length)[0]] = record
            return result

        return call

    return decorate


def _run_recorded(recorder: Recorder, call: Callable[[], R]) -> R:
    if len(RECORDS) >= MOST_RECORDS:
        RECORDS.clear()
    token = _recorder.set(recorder)
    try:
        return recorder.run(call)
    finally:
        _recorder.reset(token)


def follow_length(counts: Counts, make_plan: Callable[[], Plan]) -> Counts:
    """Mark a named tuple of counts, so that a record takes them from the plan, which must hold no data.

    A marked count may be a size in `allocate`, the programs of `launch`, or an argument of its kernel that is
    listed in `do_not_specialize`.
    """
    recorder = _recorder.get()
    if recorder is None or not recorder.at_any_length:
        return counts
    recorder.plan = recorder.paused(make_plan)
    marked = [Count(count) for count in counts]
    for place, count in enumerate(marked):
        count.place = place
    return tuple.__new__(type(counts), marked)


def allocate(
    like: torch.Tensor,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    zeroed: bool = False,
) -> torch.Tensor:
    """A contiguous tensor on the device of `like`; or with no shape, one in its shape and memory order."""
    if (recorder := _recorder.get()) is None:
        return _new_tensor(like, shape, dtype, zeroed)
    tensor = recorder.paused(_new_tensor, like, shape, dtype, zeroed)
    recorder.tensors.append(tensor)
    if shape is not None and Count in map(type, shape):
        recorder.allocations.append((shape, None, tensor.dtype, zeroed))
    else:
        recorder.allocations.append((tensor.shape, tensor.stride(), tensor.dtype, zeroed))
    return tensor


def launch(kernel: Any, programs: int, /, *arguments: object, **options: object) -> None:
    """Launch on the tensors' device. The grid has one axis, the only one that is not capped at 65,535.

    The kernel's arguments go by position or by name. Other names are Triton's options, such as `num_warps`.
    """
    try:
        values = [*arguments, *starmap(options.pop, _parameters(kernel.fn)[len(arguments) :])]
    except KeyError as missing:
        raise TypeError(f"the launch of {kernel.fn.__name__} lacks the argument {missing}") from None
    device = next(tensor.device for tensor in map(_tensor_in, values) if tensor is not None)
    run, recorder = kernel[(int(programs),)], _recorder.get()
    plain = [int(v) if type(v) is Count else v for v in values] if recorder and recorder.plan else values
    with launching_on(device):
        compiled = recorder.paused(run, *plain, **options) if recorder else run(*plain, **options)
    if recorder:
        direct = device.type == "cuda" and not INTERPRETING
        launcher = compiled.__getitem__ if direct else lambda grid: partial(kernel[grid], **options)
        recorder.launches.append((launcher, programs, values))


def take_views(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a function that only takes views. Watched, each view would take ten times as long."""
    recorder = _recorder.get()
    return recorder.paused(function, *args, **kwargs) if recorder else function(*args, **kwargs)


def _new_tensor(
    like: torch.Tensor, shape: Sequence[int] | None, dtype: torch.dtype | None, zeroed: bool
) -> torch.Tensor:
    tensor = torch.empty_like(like, dtype=dtype) if shape is None else like.new_empty(shape, dtype=dtype)
    return tensor.zero_() if zeroed else tensor


@cache
def _parameters(function: Callable[..., object]) -> list[tuple[Any, ...]]:
    """Each parameter's name and, if it has one, its default."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name,) if p.default is p.empty else (p.name, p.default) for p in parameters]


def _tensor_in(argument: object) -> torch.Tensor | None:
    """Kernels take a tensor bare, or as the first field of a view."""
    tensor = argument[0] if isinstance(argument, tuple) and argument else argument
    return tensor if isinstance(tensor, torch.Tensor) else None
