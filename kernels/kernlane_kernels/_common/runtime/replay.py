"""Allocating and launching, in a way that a call can be repeated without its Python.

Checking arguments and binding them to a Triton kernel takes longer than many kernels run. But all of that
depends only on the tensors' layouts and the other arguments, and a model repeats those in every layer.
So the first call is recorded, and the next ones allocate and launch straight from the record.

A `replayable` operator may therefore touch tensor data only through `allocate` and `launch`.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from ..hardware import INTERPRETING, launching_on

MOST_RECORDS = 2048  # a server meets ever new lengths

P = ParamSpec("P")
R = TypeVar("R")


class Allocation(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    zeroed: bool


class Launch(NamedTuple):
    run: Callable[..., object]
    arguments: list[Any]  # with no tensors, which a record must not keep alive
    tensor_at: dict[int, int]  # from an argument's position to its tensor's number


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
            for run, template, tensor_at in self.launches:
                arguments = template.copy()
                for position, number in tensor_at.items():
                    arguments[position] = _with_tensor(template[position], tensors[number])
                run(*arguments)
        results = [None if number is None else tensors[number] for number in self.results]
        return tuple(results) if self.returns_tuple else results[0]


class Recorder:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self.allocations: list[Allocation] = []
        self.launches: list[tuple[Callable[..., object], list[Any]]] = []

    def record(self, result: Any) -> Record | None:
        """None unless the launches used each tensor, and no other. Any doubt leaves the call unrecorded.

        That rules out a tensor that was copied, or read on the host, and two that share an address.
        """
        numbers = {tensor.data_ptr(): number for number, tensor in enumerate(self.tensors)}
        launches = []
        for run, arguments in self.launches:
            tensor_at = {}
            for position, argument in enumerate(arguments):
                if (tensor := _tensor_in(argument)) is not None:
                    tensor_at[position] = numbers.get(tensor.data_ptr(), -1)
                    arguments[position] = _with_tensor(argument, None)
            launches.append(Launch(run, arguments, tensor_at))
        used = {number for launch in launches for number in launch.tensor_at.values()}
        if used != set(range(len(self.tensors))):
            return None
        returns_tuple = isinstance(result, tuple)
        results = [
            None if r is None else numbers[r.data_ptr()] for r in (result if returns_tuple else [result])
        ]
        return Record(self.tensors[0].device, self.allocations, launches, results, returns_tuple)


RECORDS: dict[Hashable, Record | None] = {}
_recorder: ContextVar[Recorder] = ContextVar("recorder")


def replayable(operator: Callable[P, R]) -> Callable[P, R]:
    @wraps(operator)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = (*args, *kwargs.values())
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        key = (operator, *map(_describe, arguments), tuple(kwargs), torch.is_grad_enabled())
        if (record := RECORDS.get(key)) and not kwargs.get("validate_data"):
            return record.replay(tensors)  # type: ignore[no-any-return]
        recorder = Recorder(tensors)
        token = _recorder.set(recorder)
        try:
            result = operator(*args, **kwargs)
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
    tensor = torch.empty_like(like, dtype=dtype) if shape is None else like.new_empty(shape, dtype=dtype)
    recorder = _recorder.get()
    recorder.tensors.append(tensor)
    recorder.allocations.append(Allocation(tensor.shape, tensor.stride(), tensor.dtype, zeroed))
    return tensor.zero_() if zeroed else tensor


def launch(kernel: Any, programs: int, *arguments: object, **options: object) -> None:
    """Launch on the tensors' device. The grid has one axis, the only one that is not capped at 65,535."""
    recorder = _recorder.get()
    device = next(tensor.device for tensor in map(_tensor_in, arguments) if tensor is not None)
    with launching_on(device):
        compiled = kernel[(programs,)](*arguments, **options)
    if device.type == "cuda" and not INTERPRETING:
        constants = [options[name] for name in kernel.arg_names[len(arguments) :]]
        recorder.launches.append((compiled[(programs, 1, 1)], [*arguments, *constants]))
    else:
        recorder.launches.append((partial(kernel[(programs,)], **options), list(arguments)))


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
    tensor = argument[0] if isinstance(argument, tuple) else argument
    return tensor if isinstance(tensor, torch.Tensor) else None


def _with_tensor(argument: Any, tensor: torch.Tensor | None) -> Any:
    return tuple.__new__(type(argument), (tensor, *argument[1:])) if isinstance(argument, tuple) else tensor
