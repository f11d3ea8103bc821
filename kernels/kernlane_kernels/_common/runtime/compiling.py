"""Operators under `torch.compile`: each becomes an opaque `torch.library` op, made from its signature.

The op runs the eager operator, so its checks, errors and bits are the same. Eager calls never reach the
dispatcher, as they have no host time to spare.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from types import NoneType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..checks import check_no_grad
from .written_views import check_supported, pass_bases, view_at

P = ParamSpec("P")
R = TypeVar("R")

Arguments = dict[str, Any]
Results = Callable[[Arguments], Any]
"""What an operator returns, without running it: empty tensors, None, and the arguments that it hands back.

It must not branch on a size, or each new length would be traced again.
"""


class Kind(NamedTuple):
    """A parameter's type: in a schema, in Python, and in an error."""

    schema: str
    python: tuple[type, ...]
    words: str


_KINDS: dict[object, Kind] = {
    Tensor: Kind("Tensor", (Tensor,), "a tensor"),
    Tensor | None: Kind("Tensor?", (Tensor, NoneType), "a tensor"),
    bool: Kind("bool", (int, NoneType), "True or False"),
    int: Kind("SymInt", (int, torch.SymInt), "a Python int"),
    int | None: Kind("SymInt?", (int, torch.SymInt, NoneType), "a Python int"),
    float: Kind("float", (float, int), "a Python number"),
    float | None: Kind("float?", (float, int, NoneType), "a Python number"),
    str: Kind("str", (str,), "a string"),
    str | bool | None: Kind("str?", (str, bool, NoneType), "a string, True, False or None"),
}
# A convolution's output takes the memory order of its input, so Inductor must not choose another.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def compilable(
    results: Results,
    *,
    writes: tuple[str, ...] = (),
    writes_if_returned: str | None = None,
    ignores: tuple[str, ...] = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register `kernlane::NAME`, and send traced calls of the operator to it.

    Args:
        writes: the tensors that it changes.
        writes_if_returned: one that only some calls change. These go to `kernlane::NAME_in_place`.
        ignores: keyword arguments that it never reads. They are dropped, so that they cause no new trace
            or record.
    """

    def decorate(operator: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(operator)
        kinds = {n: _kind_of(p) for n, p in signature.parameters.items() if n not in ignores}
        bind = _binder(signature, kinds)
        count = 1 if signature.return_annotation is Tensor else 2
        name = operator.__name__.lstrip("_")
        op = in_place_op = _register(name, operator, results, kinds, writes, count)
        may_write = (*writes, writes_if_returned) if writes_if_returned else writes
        if writes_if_returned:
            in_place_op = _register(f"{name}_in_place", operator, results, kinds, may_write, count)

        def trace(args: tuple[Any, ...], kwargs: Arguments) -> Any:
            arguments = bind(args, kwargs)
            expected = results(arguments)
            parts = _parts(expected)
            in_place = writes_if_returned and _is_returned(arguments[writes_if_returned], parts)
            outputs = _parts((in_place_op if in_place else op)(arguments))
            written = [arguments[name] for name in may_write]
            actual = [outputs[at] if _is_new(part, written) else part for at, part in enumerate(parts)]
            return tuple(actual) if isinstance(expected, tuple) else actual[0]

        @wraps(operator)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if is_compiling():
                return trace(args, kwargs)  # type: ignore[no-any-return]
            for ignored in ignores:
                kwargs.pop(ignored, None)
            return operator(*args, **kwargs)

        # Dynamo limits the recompilations of a code object, so operators must not share one.
        call.__code__ = call.__code__.replace(co_name=name)  # type: ignore[attr-defined]
        return call

    return decorate


def _kind_of(parameter: inspect.Parameter) -> Kind:
    if parameter.annotation not in _KINDS:
        accepted = ", ".join(map(inspect.formatannotation, _KINDS))
        raise TypeError(f"an op cannot take `{parameter}`; annotate it as one of {accepted}")
    return _KINDS[parameter.annotation]


def _register(
    name: str,
    operator: Callable[..., Any],
    results: Results,
    kinds: dict[str, Kind],
    writes: tuple[str, ...],
    count: int,
) -> Callable[[Arguments], Any]:
    """Define an op of `count` results. Returns a function that calls it."""

    def as_op(function: Results) -> Callable[..., Any]:
        def run(*values: Any) -> Any:
            arguments = dict(zip(kinds, values, strict=False))
            for key, place in zip(writes, values[len(kinds) :], strict=True):
                if place is not None:
                    arguments[key] = view_at(arguments[key], place)
            parts = (*_parts(function(arguments)), None)[:count]
            # An op that mutates can return neither None nor an argument, so an empty tensor stands in.
            written = [arguments[key] for key in writes]
            outputs = [part if _is_new(part, written) else values[0].new_empty(0) for part in parts]
            return tuple(outputs) if count > 1 else outputs[0]

        return run

    def traced_results(arguments: Arguments) -> Any:
        if writes:
            check_supported(name)
        return results(arguments)

    parameters = [
        f"{kind.schema.replace('Tensor', f'Tensor({key}!)') if key in writes else kind.schema} {key}"
        for key, kind in kinds.items()
    ]
    parameters += [f"SymInt[]? {key}_place" for key in writes]
    schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * count)})"
    # `torch.library.custom_op` would add layers of Python, for autograd, to each call of a compiled graph.
    torch.library.define(f"kernlane::{name}", schema, tags=_TAGS)
    torch.library.impl(f"kernlane::{name}", "default", as_op(lambda arguments: operator(**arguments)))
    torch.library.register_fake(f"kernlane::{name}", as_op(traced_results))
    op, no_places = getattr(torch.ops.kernlane, name).default, (None,) * len(writes)
    pass_bases(op, {key: list(kinds).index(key) for key in writes})
    return lambda arguments: op(*arguments.values(), *no_places)


def _binder(signature: inspect.Signature, kinds: dict[str, Kind]) -> Callable[..., Arguments]:
    """As `signature.bind` with defaults, which would make a call three times as slow to trace."""
    parameters = signature.parameters
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    required, known = {name for name, p in parameters.items() if p.default is p.empty}, set(parameters)
    defaults = {name: None if name in required else parameters[name].default for name in kinds}

    def bind(args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        if len(given) < len(args) + len(kwargs) or not required <= set(given) <= known:
            signature.bind(*args, **kwargs)  # for its error
        return {**defaults, **{n: _checked(n, value, kinds[n]) for n, value in given.items() if n in kinds}}

    return bind


def _checked(name: str, value: Any, kind: Kind) -> Any:
    """A value as its schema takes it. All other checks are the operator's, when the graph runs."""
    if not isinstance(value, kind.python):
        raise ValueError(f"{name} is {type(value).__name__}; expected {kind.words}")
    if isinstance(value, Tensor):
        check_no_grad(name, value)  # grad mode may be off by then
    if name == "activation" and isinstance(value, bool):  # a schema has no unions
        return "silu" if value else None
    return value


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _is_new(part: Tensor | None, written: list[Tensor | None]) -> bool:
    """An operator returns no argument but one that it writes."""
    return part is not None and not any(part is tensor for tensor in written)


def _is_returned(tensor: Tensor | None, parts: tuple[Tensor | None, ...]) -> bool:
    return tensor is not None and any(part is tensor for part in parts)
