"""Frozen dataclasses from parsed TOML or JSON, with errors that name the key."""

import contextlib
import dataclasses
import datetime
import enum
import functools
import tomllib
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kernlane.util.errors import UsageError, suggest

T = TypeVar("T")
# From a value and its place to the typed value. Each type's is built once: a merge reads 100,000 results.
_Converter = Callable[[Any, str], Any]

_SCALARS = (str, float, int)
_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    datetime.date: "a date such as 2030-01-31",
}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(
            path.read_text(encoding="utf-8-sig")
        )  # Editors on Windows add a byte-order mark.
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML; fix this: {error}") from None


def parse(kind: type[T], value: object, where: str, *, strict: bool = False) -> T:
    """Build a `kind` from plain data. Unknown keys are errors if `strict`, and ignored otherwise."""
    result: T = _converter(typing.cast(Any, kind), strict)(value, where)
    return result


def plain(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults, as plain data."""
    return {
        key: value if isinstance(value, _SCALARS) else _plain(value)
        for key, default in _defaults(record.__class__)
        if (value := getattr(record, key)) is not default and value != default
    }


@functools.cache
def _defaults(kind: Any) -> list[tuple[str, object]]:
    return [(field.name, field.default) for field in dataclasses.fields(kind)]


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {key: _plain(getattr(value, key)) for key, _ in _defaults(value.__class__)}
    return value


@functools.cache
def _converter(kind: Any, strict: bool) -> _Converter:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value, _: value
    if origin is types.UnionType:
        present = _converter(arguments[0], strict)
        return lambda value, where: None if value is None else present(value, where)
    if origin is tuple:
        length = None if arguments[-1] is Ellipsis else len(arguments)
        return functools.partial(_sequence, _converter(arguments[0], strict), length)
    if origin is dict:
        return functools.partial(_mapping, _converter(arguments[1], strict))
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = {name: _converter(hint, strict) for name, hint in hints.items()}
        ready = {
            name: typing.get_args(h)[0] if type(h) is types.UnionType else h for name, h in hints.items()
        }
        return functools.partial(_record, kind, fields, ready, strict)
    if issubclass(kind, enum.Enum):
        return functools.partial(_member, kind, {member.value: member for member in kind})
    return functools.partial(_scalar, kind)


def _table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table, not {value!r}")
    return value


def _mapping(convert: _Converter, value: object, where: str) -> dict[str, Any]:
    return {key: convert(item, f"{where}.{key}") for key, item in _table(value, where).items()}


def _sequence(convert: _Converter, length: int | None, value: object, where: str) -> tuple[Any, ...]:
    if length is None and isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        raise UsageError(f"{where} must be a list{f' of {length}' if length else ''}, not {value!r}")
    return tuple(convert(item, f"{where}[{index}]") for index, item in enumerate(value))


def _record(
    kind: Any, fields: dict[str, _Converter], ready: dict[str, type], strict: bool, table: object, where: str
) -> Any:
    """A value of its field's `ready` type needs no converting."""
    values = {}
    for key, value in _table(table, where).items():
        if type(value) is ready.get(key):
            values[key] = value
        elif (name := key.replace("-", "_")) in fields:
            values[name] = fields[name](value, f"{where}.{key}")
        elif strict:
            raise UsageError(f"{where} has an unknown key {key!r}; {suggest(key, fields)}")
    for name in _required(kind):
        if name not in values:
            raise UsageError(f"{where} lacks the key {name!r}; add it")
    try:
        return kind(**values)
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None


@functools.cache
def _required(kind: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING]


def _member(kind: type, members: dict[str, enum.Enum], value: object, where: str) -> enum.Enum:
    if isinstance(value, str) and value in members:
        return members[value]
    raise UsageError(f"{where} must be a known {kind.__name__}, not {value!r}")


def _scalar(kind: type, value: object, where: str) -> Any:
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    if kind is datetime.date and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return datetime.date.fromisoformat(value)
    raise UsageError(f"{where} must be {_NAMES[kind]}, not {value!r}")
