"""Sending a call that the kernels refuse back to the engine.

A refusal is a `ValueError`, or a call that does not fit the signature, as when a newer engine adds an
argument. Both come before anything is written, so the engine's kernel starts from the same tensors.
"""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

LOG = logging.getLogger("kernlane_kernels.engines")
REPORTED: set[tuple[str, str]] = set()


def require_defaults(**arguments: tuple[object, object]) -> None:
    """Refuse the arguments, given as (value, default), that ask for something that the kernels lack."""
    for name, (value, default) in arguments.items():
        if isinstance(value, torch.Tensor) or value != default:
            shown = repr(value) if isinstance(value, int | float | str) else "given"
            raise ValueError(f"{name} is {shown}; these kernels support only {default!r}")


def serve(ours: Function, theirs: Function, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        # A compiled graph checks most arguments only when it runs, which is too late to go back.
        report(ours.__name__, "torch.compile is tracing the call")
        return theirs(*args, **kwargs)
    try:
        return attempt(ours, args, kwargs)
    except ValueError as refusal:
        report(ours.__name__, str(refusal))
    return theirs(*args, **kwargs)


def attempt(ours: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call our function. Binding its arguments takes long, so that is tried only after an error."""
    try:
        return ours(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(ours).bind(*args, **kwargs)
        except TypeError as misfit:
            raise ValueError(f"arguments do not fit: {misfit}") from None
        raise


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def report(function: str, reason: str) -> None:
    """Once for each function and argument. A reason starts with the argument, and may go on with sizes.

    The decorator makes tracing run this, and leave it out of the graph.
    """
    if (key := (function, reason.partition(" ")[0])) not in REPORTED:
        REPORTED.add(key)
        LOG.warning("kernlane leaves such calls of %s to the engine's own kernel: %s", function, reason)
