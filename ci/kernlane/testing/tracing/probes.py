"""Put a probe at the start of each function of a module, as it is compiled. Its source stays as it is.

Python 3.11 has no other way to see calls that does not slow every function of every library.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from kernlane.contract.traces import unit
from kernlane.testing.tracing import marks

_MARKS = "__kernlane__"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_STORING = {"append", "extend", "insert", "put", "setdefault", "update"}


@dataclass(frozen=True)
class Probe:
    unit: str
    keeps_results: bool  # It may answer a later call from what an earlier one computed.
    wraps: tuple[str, ...] = ()  # If it is a decorator's wrapper, the definitions that it stands for.


class Probes:
    """All the probes of a process, by name."""

    def __init__(self) -> None:
        self.by_name: dict[str, Probe] = {}

    def compile(self, source: bytes, path: str, file: str) -> CodeType:
        """The module's code. It ends by giving `marks.on_import` the names that may hold a wrapper."""
        module = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(module, ast.Module)
        names = []
        for statement in _statements(module):
            if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
                self._insert(statement, unit(file, statement.name))
                if statement.decorator_list or isinstance(statement, ast.ClassDef):
                    names.append(statement.name)
            names += [target.id for target in _targets(statement) if isinstance(target, ast.Name)]
        futures = sum(isinstance(s, ast.ImportFrom) and s.module == "__future__" for s in module.body)
        start = _has_docstring(module) + futures
        module.body[start:start] = ast.parse(f"import {marks.__name__} as {_MARKS}").body
        module.body += ast.parse(f"{_MARKS}.on_import({file!r}, {tuple(names)!r})").body
        return compile(module, path, "exec", dont_inherit=True)

    def of(self, code: CodeType) -> Probe | None:
        names = code.co_names
        return self.by_name.get(names[1]) if len(names) > 1 and names[0] == _MARKS else None

    def tag(self, wrapper: FunctionType, wrapped: str) -> None:
        """Give a wrapper a probe of its own, since it may answer without calling what it wraps."""
        code = wrapper.__code__
        if wrapper.__closure__ and (probe := self.of(code)):
            name = self._add(Probe(probe.unit, probe.keeps_results, (*probe.wraps, wrapped)))
            wrapper.__code__ = code.replace(co_names=(_MARKS, name, *code.co_names[2:]))

    def _insert(self, definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, owner: str) -> None:
        statements = list(_statements(definition))
        for statement in statements:
            if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
                self._insert(statement, owner)
        if isinstance(definition, _FUNCTIONS):
            name = self._add(Probe(owner, _keeps_results(definition, statements)))
            read = ast.Attribute(ast.Name(_MARKS, ast.Load()), name, ast.Load())
            probe = ast.fix_missing_locations(ast.copy_location(ast.Expr(read), definition.body[0]))
            definition.body.insert(_has_docstring(definition), probe)

    def _add(self, probe: Probe) -> str:
        name = f"{marks.PREFIX}{len(self.by_name)}"
        self.by_name[name] = probe
        return name


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """Those of one scope, at any depth. Leaving expressions alone makes this quick."""
    for block in _BLOCKS:
        for statement in getattr(scope, block, ()):
            yield statement
            if not isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
                yield from _statements(statement)


def _targets(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    return [statement.target] if isinstance(statement, ast.AnnAssign) else []


def _has_docstring(scope: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return ast.get_docstring(scope, clean=False) is not None


def _keeps_results(function: ast.FunctionDef | ast.AsyncFunctionDef, statements: list[ast.AST]) -> bool:
    """Whether it is decorated as a cache, or stores into something that outlives the call."""
    if any(re.search("cache|memo", ast.unparse(d).partition("(")[0]) for d in function.decorator_list):
        return True
    if any(isinstance(statement, ast.Global | ast.Nonlocal) for statement in statements):
        return True
    arguments = function.args.args
    # A default that is a container outlives the call, and so may whatever a variable is a second name for.
    lasting = zip(reversed(arguments), reversed(function.args.defaults), strict=False)
    own = {each.arg for each in arguments} - {"self", "cls"}
    own -= {each.arg for each, default in lasting if not isinstance(default, ast.Constant)}
    for statement in statements:
        if any(_base(changed) not in own for changed in _changed_by(statement)):
            return True
        for name, value in _bindings(statement):
            if not isinstance(value, ast.Name | ast.Attribute | ast.Subscript) or _base(value) in own:
                own.add(name)
    return False


def _bindings(statement: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Each variable that it sets, and the expression that the value is, or is unpacked from."""
    pending = [(target, getattr(statement, "value", None)) for target in _targets(statement)]
    for target, value in pending:
        match target, value:
            case ast.Name(name), _:
                yield name, value
            case ast.Tuple(targets), ast.Tuple(values):
                pending += zip(targets, values, strict=False)
            case ast.Tuple(targets), _:
                pending += [(each, value) for each in targets]


def _changed_by(statement: ast.AST) -> Iterator[ast.expr]:
    yield from (target for target in _targets(statement) if isinstance(target, ast.Attribute | ast.Subscript))
    value = getattr(statement, "value", None)
    for each in value.values if isinstance(value, ast.BoolOp) else [value]:
        match each:
            case ast.Call(ast.Attribute(container, method)) if method in _STORING:
                yield container
            case ast.Call(ast.Name("setattr"), [holder, *_]):
                yield holder


def _base(target: ast.expr) -> str:
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    return target.id if isinstance(target, ast.Name) else ""
