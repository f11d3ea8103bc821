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
from functools import cache, partial, wraps
from itertools import starmap
from types import NoneType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import triton.language as tl

from ..hardware import INTERPRETING, launching_on
from . import watch

MOST_RECORDS = 2048  # a server meets ever new lengths

P = ParamSpec("P")
R = TypeVar("R")

# What a record may keep of a launch. Anything else might hold a tensor, as a descriptor does.
_PLAIN = frozenset({int, float, bool, str, NoneType, tl.constexpr, tl.dtype})


def is_enabled() -> bool:
    value = os.environ.get("KERNLANE_REPLAY") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"KERNLANE_REPLAY is {value!r}; expected 0 (off) or 1 (on)")
    return value == "1" and watch.AVAILABLE


ENABLED = is_enabled()


# Plain tuples, since a first call would spend a microsecond on making each named one.
Allocation = tuple[Sequence[int], Sequence[int], torch.dtype, bool]
"""Shape, strides, dtype, and whether it starts as zeros."""
Gap = tuple[int, int, Any, tuple[Any, ...]]
"""Where a launch takes a tensor: its position, the tensor's number, and any view's type and other fields."""
Launch = tuple[Callable[..., object], list[Any], list[Gap]]
"""What to call, and its arguments, with gaps for the tensors, which a record must not keep alive."""


class Record(NamedTuple):
    """Tensors are numbered as they appear: the call's own, then those that it allocates."""

    device: torch.device
    allocations: list[Allocation]
    launches: list[Launch]
    results: list[int | None]
    returns_tuple: bool

    def replay(self, tensors: list[torch.Tensor]) -> Any:
        for shape, strides, dtype, zeroed in self.allocations:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            tensors.append(tensor.zero_() if zeroed else tensor)
        with launching_on(self.device):
            for run, template, gaps in self.launches:
                arguments = template.copy()
                for position, number, view, fields in gaps:
                    tensor = tensors[number]
                    arguments[position] = tuple.__new__(view, (tensor, *fields)) if view else tensor
                run(*arguments)
        results = [None if number is None else tensors[number] for number in self.results]
        return tuple(results) if self.returns_tuple else results[0]


class Recorder(watch.Watch):
    """Lives for one call. `allocate` and `launch` add to it as the operator runs, and `record` ends it."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self.allocations: list[Allocation] = []
        self.launches: list[tuple[Callable[..., object], list[Any]]] = []

    def record(self, result: Any) -> Record | None:
        """None unless the launches used each tensor and no other, and the results are among those tensors.

        That rules out a tensor that was copied, one that was given twice, and a result that is a view.
        """
        if self.touched_data or not self.launches:
            return None
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
        launches, used = [], set()
        for run, arguments in self.launches:
            gaps: list[Gap] = []
            for position, argument in enumerate(arguments):
                if type(argument) in _PLAIN:
                    continue
                tensor, view, fields = argument, None, ()
                if isinstance(argument, tuple) and argument:
                    tensor, view, fields = argument[0], type(argument), argument[1:]
                    if not _PLAIN.issuperset(map(type, fields)):
                        return None
                    if type(tensor) in _PLAIN:
                        continue
                number = numbers.get(id(tensor))
                if number is None and (number := self._number_by_address(tensor)) is None:
                    return None
                arguments[position] = None
                gaps.append((position, number, view, fields))
                used.add(number)
            launches.append((run, arguments, gaps))
        returns_tuple = type(result) is tuple
        parts = result if returns_tuple else [result]
        results = [None if part is None else numbers.get(id(part), -1) for part in parts]
        if len(used) < len(self.tensors) or -1 in results:
            return None
        return Record(self.tensors[0].device, self.allocations, launches, results, returns_tuple)

    def _number_by_address(self, view: object) -> int | None:
        """A kernel gets only an address and a type, so a view may stand for the one tensor that has both."""
        if not isinstance(view, torch.Tensor):
            return None
        address = view.data_ptr()
        found = [number for number, tensor in enumerate(self.tensors) if tensor.data_ptr() == address]
        return found[0] if len(found) == 1 and self.tensors[found[0]].dtype == view.dtype else None


RECORDS: dict[Hashable, Record | None] = {}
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
        key = (operator, *map(_describe, arguments), tuple(kwargs), torch.is_grad_enabled())
        record = RECORDS.get(key, _UNSEEN)
        if isinstance(record, Record):
            return record.replay(tensors)  # type: ignore[no-any-return]
        if record is None:
            return operator(*args, **kwargs)
        recorder = Recorder(tensors)
        token = _recorder.set(recorder)
        try:
            result = recorder.run(operator, *args, **kwargs)
        finally:
            _recorder.reset(token)
        if len(RECORDS) >= MOST_RECORDS:
            RECORDS.clear()
        RECORDS[key] = recorder.record(result)
        return result

    return call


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
    run, recorder = kernel[(programs,)], _recorder.get()
    with launching_on(device):
        compiled = recorder.paused(run, *values, **options) if recorder else run(*values, **options)
    if recorder:
        direct = device.type == "cuda" and not INTERPRETING
        recorder.launches.append((compiled[(programs, 1, 1)] if direct else partial(run, **options), values))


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


def _describe(argument: object) -> Hashable:
    """All that a check or a launch may depend on. Triton compiles for a pointer's alignment."""
    if isinstance(argument, torch.Tensor):
        aligned = argument.data_ptr() % 16 == 0
        return (
            argument.shape,
            argument.stride(),
            argument.dtype,
            argument.device,
            aligned,
            argument.requires_grad,
        )
    if argument is None or isinstance(argument, (int, float, str)):
        return argument
    return repr(argument)


def _tensor_in(argument: object) -> torch.Tensor | None:
    """Kernels take a tensor bare, or as the first field of a view."""
    tensor = argument[0] if isinstance(argument, tuple) and argument else argument
    return tensor if isinstance(tensor, torch.Tensor) else None
