"""The simplest rule over named parameters that holds for every failing case, and for no passing one."""

import functools
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kernlane.model.matrix import Matrix
from kernlane.report.causes.parameters import UNNAMED, ParameterIndex, Parameters, function_of

# With more freedom than this, some rule fits any failures, and explains none.
_MOST_CONDITIONS, _MOST_VALUES, _MOST_RULES = 3, 5, 3
_MOST_NAMES = 16
_SPARE_CASES = 20_000

_ByColumn = Mapping[str, Sequence[Parameters]]


class PatternFinder:
    """Holds a cause's cases against the passes of the same test functions, in the same columns.

    Many causes can share one huge function, so only the first to ask are sure to be served.
    """

    def __init__(self, matrix: Matrix, index: ParameterIndex) -> None:
        self._results = {column.name: column.results for column in matrix.columns}
        self._index = index
        self._passes: dict[str, dict[str, list[str]]] = {}  # By column and function.
        self._cases_left = _SPARE_CASES + sum(map(len, self._results.values()))

    def find(self, failing: Mapping[str, Sequence[str]], known: Mapping[str, Parameters]) -> str:
        """`failing` has the tests of each column, and `known` their parameters."""
        functions = set(map(function_of, known))
        first = next(iter(known.values()))
        # A position in an id means something else in each function.
        names = [name for name in first if len(functions) == 1 or not name.startswith(UNNAMED)]
        names = [name for name in names[:_MOST_NAMES] if all(name in case for case in known.values())]
        if not names:
            return ""
        passes = {
            c: {function: self._passes_in(c).get(function, []) for function in functions} for c in failing
        }
        if (count := sum(len(tests) for of in passes.values() for tests in of.values())) > self._cases_left:
            return ""
        self._cases_left -= count
        return _pattern(
            names,
            {column: [known[test] for test in tests] for column, tests in failing.items()},
            {column: self._index.distinct(tests) for column, tests in passes.items()},
        )

    def _passes_in(self, column: str) -> dict[str, list[str]]:
        if column not in self._passes:
            passes = self._passes[column] = defaultdict(list)
            for test, result in self._results[column].items():
                if result.state.is_pass:
                    passes[function_of(test)].append(test)
        return self._passes[column]


def _pattern(names: Sequence[str], failing: _ByColumn, passing: _ByColumn) -> str:
    """Cards have different limits, so each may need a rule of its own."""
    everywhere = _rule(names, [*itertools.chain(*failing.values())], [*itertools.chain(*passing.values())])
    if everywhere or len(failing) == 1:
        return everywhere
    columns: dict[str, list[str]] = {}
    for column, cases in failing.items():
        rule = _rule(names, cases, passing[column]) if passing[column] else "every case"
        if not rule:
            return ""
        columns.setdefault(rule, []).append(column)
    if not 1 < len(columns) <= _MOST_RULES:
        return ""
    return "; ".join(f"{rule} on {', '.join(cards)}" for rule, cards in columns.items())


def _rule(names: Sequence[str], failing: Sequence[Parameters], passing: Sequence[Parameters]) -> str:
    if not passing:
        return ""
    conditions: dict[str, str] = {}
    excluded: dict[str, int] = {}  # A mask of the passing cases that each condition rules out.
    for name in names:
        bad, seen = {case[name] for case in failing}, [case.get(name) for case in passing]
        others = {value for value in set(seen) - bad if value is not None}
        if others and (condition := _condition(name, bad, others)):
            conditions[name] = condition
            excluded[name] = int.from_bytes(bytes(map(others.__contains__, seen)))
    for count in range(1, min(_MOST_CONDITIONS, len(failing)) + 1):
        rules = [
            " and ".join(conditions[name] for name in chosen)
            for chosen in itertools.combinations(conditions, count)
            if functools.reduce(operator.or_, map(excluded.__getitem__, chosen)).bit_count() == len(passing)
        ]
        if rules:
            return min(rules, key=lambda rule: rule.count(","))
    return ""


def _condition(name: str, bad: set[str], others: set[str]) -> str:
    """What is true of every value in `bad`, and of none in `others`, if that can be said shortly."""
    if len(bad) <= _MOST_VALUES:
        return _membership(name, bad, "=", "in")
    if all(math.isfinite(_number(value)) for value in bad | others):
        low, high = min(bad, key=_number), max(bad, key=_number)
        below = sum(_number(value) < _number(low) for value in others)
        above = sum(_number(value) > _number(high) for value in others)
        if below + above == len(others):
            if below and above:
                return f"{low} <= {name} <= {high}"
            return f"{name} >= {low}" if below else f"{name} <= {high}"
    return _membership(name, others, "!=", "not in") if len(others) <= _MOST_VALUES else ""


def _membership(name: str, values: set[str], one: str, several: str) -> str:
    listed = ", ".join(sorted(values, key=_natural))
    return f"{name} {one} {listed}" if len(values) == 1 else f"{name} {several} ({listed})"


def _number(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        return math.inf


def _natural(value: str) -> tuple[float, str]:
    return _number(value), re.sub(r"\d+", lambda digits: digits[0].zfill(20), value)
