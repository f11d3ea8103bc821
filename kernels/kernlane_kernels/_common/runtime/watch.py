"""Notices when an operator uses torch on tensor data, which a record of its launches would leave out.

This is the only place that uses torch's private stack of dispatch modes. A mode there sees the ops, and not
the reads of shapes and strides, so an operator that runs no op pays almost nothing for it.
"""

import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..hardware import INTERPRETING

P = ParamSpec("P")
R = TypeVar("R")

try:
    # Entering a `TorchDispatchMode` takes several times as long, and its first op imports Dynamo.
    from torch._C import _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack

    AVAILABLE = True
except ImportError as error:
    AVAILABLE = False
    warnings.warn(
        f"kernlane_kernels cannot replay calls with torch {torch.__version__}, "
        f"so each call takes longer on the host: {error}",
        RuntimeWarning,
        stacklevel=1,
    )


class Watch:
    """Runs one call, and then says whether it `touched_data`. Taking a view does not count."""

    touched_data = False

    def run(self, operator: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        _push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]
        try:
            if not INTERPRETING:
                return operator(*args, **kwargs)
            with _HostReads(self):
                return operator(*args, **kwargs)
        finally:
            _pop_torch_dispatch_stack(None)

    def paused(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        mode = _pop_torch_dispatch_stack(None)
        try:
            return function(*args, **kwargs)
        finally:
            _push_on_torch_dispatch_stack(mode)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        # In inference mode, `to` and `reshape` arrive here as views even when they copy.
        if not (op.is_view and _shares_memory(result, args[0])):
            self.touched_data = True
        return result


class _HostReads(TorchFunctionMode):
    """Python reads a CPU tensor without any op. From a GPU, it needs a copy, which is one."""

    READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self.READS:
            self._watch.touched_data = True
        return function(*args, **kwargs or {})


def _shares_memory(views: Tensor | list[Tensor], base: Tensor) -> bool:
    storage = base.untyped_storage()
    return all(view.untyped_storage() is storage for view in (views if isinstance(views, list) else [views]))
