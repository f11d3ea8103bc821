"""The record of a call's allocations and launches: how it is made, and how it is played back."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields as fields_of
from dataclasses import is_dataclass
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..hardware import launching_on
from . import watch

# What a record may keep of a launch. Anything else might hold a tensor.
_PLAIN = frozenset({int, float, bool, str, NoneType, tl.constexpr, tl.dtype})

Plan = Callable[[int], tuple[Hashable, Sequence[int]]]
"""What an operator makes of a length: the choices that select its launches, and the counts that they take."""


class Count(int):
    """One of a plan's counts, which a record looks up anew on each call. Arithmetic on it loses that."""

    place: int


# Plain tuples, since a first call would spend a microsecond on making each named one.
Allocation = tuple[Sequence[int], Sequence[int] | None, torch.dtype, bool]
"""Shape, strides, dtype, and whether it starts as zeros. Without strides, the shape holds a `Count`."""
Gap = tuple[int, int, Any, tuple[Any, ...]]
"""Where a launch takes a tensor: its position, the tensor's number, how to build any view, and its fields."""
Launcher = Callable[[tuple[int, int, int]], Callable[..., object]]
"""Takes a grid, and gives what to call."""
Launch = tuple[Launcher, int, list[Any], list[Gap], list[tuple[int, int]]]
"""With its programs and arguments. These have gaps for the tensors, which a record must not keep alive, and
a position and a place for each `Count`."""


class Record(NamedTuple):
    """Tensors are numbered as they appear: the call's own, then those that it allocates."""

    device: torch.device
    allocations: list[Allocation]
    launches: list[Launch]
    results: list[int | None]
    returns_tuple: bool

    def replay(self, tensors: list[torch.Tensor], counts: Sequence[int]) -> Any:
        for shape, strides, dtype, zeroed in self.allocations:
            if strides is None:
                sizes = [counts[size.place] if type(size) is Count else size for size in shape]
                tensor = torch.empty(sizes, dtype=dtype, device=self.device)
            else:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            tensors.append(tensor.zero_() if zeroed else tensor)
        with launching_on(self.device):
            for launcher, programs, template, gaps, counted in self.launches:
                arguments = template.copy()
                for position, number, view, fields in gaps:
                    tensor = tensors[number]
                    arguments[position] = view((tensor, *fields)) if view else tensor
                for position, place in counted:
                    arguments[position] = counts[place]
                launcher((counts[programs.place] if type(programs) is Count else programs, 1, 1))(*arguments)
        results = [None if number is None else tensors[number] for number in self.results]
        return tuple(results) if self.returns_tuple else results[0]


class Recorder(watch.Watch):
    """Lives for one call. `allocate` and `launch` add to it as the operator runs, and `record` ends it."""

    def __init__(self, tensors: list[torch.Tensor], at_any_length: bool) -> None:
        self.tensors, self.at_any_length = tensors, at_any_length
        self.plan: Plan | None = None
        self.allocations: list[Allocation] = []
        self.launches: list[tuple[Launcher, int, list[Any]]] = []

    def record(self, result: Any) -> Record | None:
        """None unless the launches used each tensor and no other, and the results are among those tensors.

        That rules out a tensor that was copied, one that was given twice, and a result that is a view.
        """
        if self.touched_data or not self.launches:
            return None
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
        launches, used = [], set()
        for launcher, programs, arguments in self.launches:
            gaps: list[Gap] = []
            counted = [(at, count.place) for at, count in enumerate(arguments) if type(count) is Count]
            for position, argument in enumerate(arguments):
                if type(argument) in _PLAIN or type(argument) is Count:
                    continue
                tensor = argument
                view: Any = None
                fields: tuple[Any, ...] = ()
                if isinstance(argument, tuple) and argument:
                    tensor, view, fields = argument[0], partial(tuple.__new__, type(argument)), argument[1:]
                    if not _PLAIN.issuperset(map(type, fields)):
                        return None
                    if type(tensor) in _PLAIN:
                        continue
                elif is_dataclass(argument):  # a tensor descriptor, whose first field is its tensor
                    tensor, *others = (getattr(argument, f.name) for f in fields_of(argument) if f.init)
                    view, fields = partial(_rebuild, type(argument)), tuple(others)
                    if any(isinstance(field, torch.Tensor) for field in fields):
                        return None
                number = numbers.get(id(tensor))
                if number is None and (number := self._number_by_address(tensor)) is None:
                    return None
                arguments[position] = None
                gaps.append((position, number, view, fields))
                used.add(number)
            launches.append((launcher, programs, arguments, gaps, counted))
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


def _rebuild(descriptor: Callable[..., object], fields: tuple[Any, ...]) -> object:
    return descriptor(*fields)
