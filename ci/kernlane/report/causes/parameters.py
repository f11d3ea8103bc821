"""Each test's parameters by name: from the plan, or else as far as its id and traceback give them."""

import functools
import math
import re
from collections.abc import Iterable, Mapping

from kernlane.model.matrix import Matrix

Parameters = dict[str, str]

UNNAMED = "parameter "  # With its position in the id.
_SEPARATOR = re.compile(r"(?<=[^-=])(?<!\de)-")  # Not the sign in `-1`, `x=-1` or `1e-05`.
_ARGUMENT = re.compile(r"(?:\n|, )(\w+) = '?(?:torch\.)?([^\s,']*)")
_SAMPLES = 8
_DIGITS = re.compile(r"\d{1,18}")


def function_of(test: str) -> str:
    return test.partition("[")[0]


class ParameterIndex:
    """Looks parameters up as they are asked for. `failures` gives bad cases' messages, by function."""

    def __init__(self, matrix: Matrix, failures: Mapping[str, Mapping[str, str]]) -> None:
        self.planned: dict[str, str] = {}
        for column in matrix.columns:
            self.planned |= column.parameters
        self.names = {function: _names_by_position(messages) for function, messages in failures.items()}

    def of(self, test: str) -> Parameters:
        if test in self.planned:
            return dict(map(_pair, self.planned[test].split("\n")))
        function, _, inside = test.partition("[")
        pairs = zip(self.names.get(function, ()), _values(inside), strict=False)
        return dict((_pair(v) if "=" in v else (n, v) for n, v in pairs) if "=" in inside else pairs)

    def distinct(self, functions: Mapping[str, Iterable[str]]) -> list[Parameters]:
        """Of these functions' tests, without repeats: functions often share one grid of values."""
        tests: dict[object, str] = {}
        for function, cases in functions.items():
            names, start = tuple(self.names.get(function, ())), len(function)
            tests |= {self.planned.get(test) or (names, test[start:]): test for test in cases}
        return list(map(self.of, tests.values()))


@functools.lru_cache(maxsize=4096)
def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name, value


def _values(inside: str) -> list[str]:
    """Of what follows the `[` of an id."""
    inside = inside[:-1]
    has_sign = inside.startswith("-") or "--" in inside or "e-" in inside or "=-" in inside
    return (_SEPARATOR.split(inside) if has_sign else inside.split("-")) if inside else []


def _names_by_position(messages: Mapping[str, str]) -> list[str]:
    """pytest's traceback starts with the test's arguments. A position gets the one name that always fits."""
    fitting: dict[int, set[str]] = {}
    step = len(messages) // _SAMPLES + 1
    for test in list(messages)[::step]:
        arguments = _ARGUMENT.findall("\n" + messages[test].partition("def ")[0])
        for position, value in enumerate(_values(test.partition("[")[2])):
            # An object's id is its parameter's name and a number.
            fit = {name for name, given in arguments if value == given or name == value.rstrip("0123456789")}
            fitting[position] = fitting.get(position, fit) & fit
    sole = [min(names) if len(names) == 1 else "" for names in fitting.values()]
    return [name if name and sole.count(name) == 1 else f"{UNNAMED}{i}" for i, name in enumerate(sole, 1)]


def size(values: Iterable[str]) -> int:
    """The product of the numbers in them, which is roughly how much work the case is."""
    return math.prod(map(_size, values))


@functools.lru_cache(maxsize=4096)
def _size(value: str) -> int:
    is_fraction = re.fullmatch(r"-?\d*(\.\d+|[\d.]*e[-+]\d+)", value)
    return 1 if is_fraction else math.prod(int(digits) or 1 for digits in _DIGITS.findall(value))
