"""Recognise a test's parameters from one process to the next, where their addresses differ."""

import functools
import hashlib
import re
import types
from collections.abc import Iterable
from typing import Any

import pytest

from kernlane.model.mix_ups import FROM_SET

_PLAIN = (str, bytes, int, float, complex, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# A parameter can be a whole model. So much of it is enough to tell it from the others.
_DEPTH, _PARTS = 12, 2000


class Values:
    """A pytest plugin that puts each set of parameters in order, and digests the parameters of any test."""

    def __init__(self) -> None:
        # By `id`. Each entry holds its value, so that no other can get its address.
        self._digests: dict[int, tuple[object, str]] = {}
        self._from_sets: set[int] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        parametrize = metafunc.parametrize

        def in_order(argnames: Any, argvalues: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(argvalues, set | frozenset):
                argvalues = self._sorted(argvalues, metafunc.definition.nodeid)
            parametrize(argnames, argvalues, *args, **kwargs)

        metafunc.parametrize = in_order  # type: ignore[method-assign]

    def digests(self, item: pytest.Item) -> str:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return " ".join(self._digest(given[name]) for name in sorted(given))

    def _sorted(self, values: Iterable[object], test: str) -> list[object]:
        described = sorted(((describe(value), value) for value in values), key=lambda pair: pair[0])
        if len(dict(described)) < len(described):
            complaint = "come from a set, and look alike, so no order holds in every process; use a list"
            pytest.fail(f"the parameters of {test} {complaint}", pytrace=False)
        for _, value in described:
            parts = value if isinstance(value, tuple) else ()
            self._from_sets |= {id(part) for part in (value, *parts) if not isinstance(part, _PLAIN)}
        return [value for _, value in described]

    def _digest(self, value: object) -> str:
        if id(value) not in self._digests:
            digest = hashlib.sha256(describe(value).encode(errors="replace")).hexdigest()[:10]
            self._digests[id(value)] = value, FROM_SET * (id(value) in self._from_sets) + digest
        return self._digests[id(value)][1]


def describe(value: object) -> str:
    """A text that two values share if they were made in the same way."""
    left = _PARTS

    def walk(value: Any, depth: int) -> str:
        nonlocal left
        left -= 1
        if isinstance(value, _PLAIN):
            return hex(value) if type(value) is int else repr(value)
        if depth == 0 or left < 0:
            return type(value).__name__
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(walk(part, depth - 1) for part in value))}}}"
        try:
            name, parts = _taken_apart(value)
            return f"{name}({','.join(walk(part, depth - 1) for part in parts if left > 0)})"
        except Exception:  # A value's own methods may raise anything.
            return type(value).__name__

    return walk(value, _DEPTH)


def _taken_apart(value: Any) -> tuple[str, Iterable[object]]:
    match value:
        case tuple() | list():
            return type(value).__name__, value
        case dict():
            return "dict", value.items()
        case type() | types.ModuleType():
            return repr(value), ()
        case types.FunctionType(__code__=code):
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            body = code.co_firstlineno, code.co_code, code.co_names, code.co_consts
            return f"{value.__module__}.{value.__qualname__}", (*body, value.__defaults__, *held)
        case types.CodeType():
            return "code", (value.co_code, value.co_names, value.co_consts)
        case types.MethodType():
            return "method", (value.__func__, value.__self__)
        case functools.partial():
            return "partial", (value.func, value.args, value.keywords)
    if getattr(value, "is_cuda", False) is True:
        return "tensor", (tuple(value.shape), str(value.dtype))  # Reading it would wait for the GPU.
    # Even a class with a `repr` of its own may leave out what tells its objects apart.
    return _ADDRESS.sub("", repr(value)), [object.__getstate__(value)]
