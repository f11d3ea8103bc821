"""Under `torch.compile`, an op that writes to a view is given the view's base, and takes the view itself.

Torch would rebuild the view from a storage offset, and 2.10 and 2.13 can both get that wrong in silence:
when the offset comes from dynamic sizes, and when the base has an offset too, as one layer of a cache does.

This is the only place that uses the private names of torch's functionalisation.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

try:
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    _missing = None
except ImportError as error:  # eager calls need neither
    _missing = error

Place = Sequence[int]
"""Where a view lies in its base: its offset from the base's start, its sizes, and its strides."""


def check_supported(operator: str) -> None:
    if _missing:
        raise RuntimeError(
            f"{operator} updates tensors in place, which kernlane_kernels cannot trace safely with torch "
            f"{torch.__version__}; call it outside torch.compile. The cause: {_missing}"
        )


def pass_bases(op: Any, positions: dict[str, int]) -> None:
    """The op writes the named arguments at `positions`, and has a last one for the `Place` of each."""
    if _missing:
        return

    def functionalize(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        values = list(args)
        for last, position in enumerate(positions.values(), start=-len(positions)):
            view = values[position]
            if view is not None and (base := get_base(view)) is not None:  # type: ignore[no-untyped-call]
                values[position], values[last] = base, _place(view, base)
        _check_own_buffers({name: values[at] for name, at in positions.items()})
        return mode.__torch_dispatch__(op, types, tuple(values), kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize)


def _check_own_buffers(bases: dict[str, Any]) -> None:
    """Of two such inputs Inductor copies one on each call, and with dynamic sizes misplaces the copy."""
    given = [(name, base.from_functional()) for name, base in bases.items() if base is not None]
    for (first, one), (second, other) in combinations(given, 2):
        if one is not other and one.untyped_storage() is other.untyped_storage():
            raise ValueError(
                f"{first} and {second} are parts of one buffer, which torch.compile cannot update in place; "
                "give each its own or, if they share a dtype, cut both from it inside the compiled code"
            )


def _place(view: Any, base: Any) -> Place:
    # After an earlier write, the base is a new tensor in the graph, and its wrapper's layout is out of date.
    view, base = view.from_functional(), base.from_functional()
    offset = int(view.storage_offset() - base.storage_offset())  # Inductor would take a dynamic one as 0
    return [offset, *view.shape, *view.stride()]


def view_at(base: Tensor, place: Place) -> Tensor:
    offset, *layout = place
    rank = len(layout) // 2
    return base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)
