"""A test's parameters by name. Its id has only their values, and for a dtype not even that."""

import dataclasses
import enum
import numbers
import types

import pytest

from kernlane.util.text import one_line

_LONGEST = 60
_MOST_FIELDS = 16


def parameters_of(item: pytest.Item) -> str:
    """A line of NAME=VALUE for each parameter that has a short spelling."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    spelt = ((name, _spelling(value)) for pair in given.items() for name, value in _by_field(*pair).items())
    return "\n".join(f"{name}={one_line(text)}" for name, text in spelt if text and len(text) <= _LONGEST)


def _by_field(name: str, value: object) -> dict[str, object]:
    """A configuration counts as its fields, so that a failure can be traced to `config.head_dim`."""
    fields = _as_dict(value)
    if not (isinstance(fields, dict) and 0 < len(fields) <= _MOST_FIELDS):
        return {name: value}
    are_names = all(isinstance(key, str) and key.isidentifier() for key in fields)
    return {f"{name}.{key}": field for key, field in fields.items()} if are_names else {name: value}


def _as_dict(value: object) -> object:
    """The fields of a dataclass or a named tuple. Any other value is returned as it is."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else value


def _spelling(value: object, depth: int = 3) -> str | None:
    """None for a value whose `repr` may be slow, touch the GPU or hold an address."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str):
        return value or "''"
    if isinstance(value, int) and value.bit_length() > 4 * _LONGEST:
        return None  # Python refuses to spell the largest.
    if value is None or isinstance(value, numbers.Number) or type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    value = _as_dict(value)
    if isinstance(value, dict | tuple | list) and depth and len(value) <= _LONGEST:
        is_keyed = isinstance(value, dict)
        items = value.items() if isinstance(value, dict) else ((item,) for item in value)
        parts = [[_spelling(part, depth - 1) or "" for part in item] for item in items]
        text = ", ".join(map(": ".join, parts))
        return (f"{{{text}}}" if is_keyed else f"({text})") if all(map(all, parts)) else None
    if isinstance(value, types.ModuleType):
        return value.__name__
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) and name.isidentifier() else None
