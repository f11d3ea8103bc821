"""Cut a Python file into its top-level definitions, each with a digest and the names that it mentions.

A digest is of the syntax tree, so comments and layout are no part of it. All pure.
"""

import ast
import hashlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kernlane.contract.traces import BODY

Chain = tuple[str, ...]  # `a.b.c`
MAIN = "__main__"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DECLARATION = re.compile(rb"#[ \t]*kernlane:.*")  # A script's needs.


@dataclass(frozen=True)
class Import:
    module: str  # With its leading dots.
    name: str = ""  # What is taken from it, if anything.


@dataclass
class Definition:
    """All the top-level statements that bind one name."""

    statements: list[ast.stmt] = field(default_factory=list)

    @property
    def is_function(self) -> bool:
        return all(isinstance(statement, _FUNCTIONS) for statement in self.statements)

    @property
    def is_import(self) -> bool:
        return all(isinstance(statement, ast.Import | ast.ImportFrom) for statement in self.statements)


def is_test(name: str) -> bool:
    return name.startswith(("test", "Test"))


class Outline:
    """Raises SyntaxError or ValueError for a file that this Python cannot read."""

    def __init__(self, source: bytes) -> None:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
        self._declarations = _DECLARATION.findall(source)
        self.definitions: dict[str, Definition] = defaultdict(Definition, {BODY: Definition()})
        self.imports: dict[str, list[Import]] = defaultdict(list)  # By the name that each binds, or "*".
        self.loads: list[Import] = []  # What importing this file imports.
        for statement in module.body:
            self._add(statement)
        self.definitions, self.imports = dict(self.definitions), dict(self.imports)

    def digests(self) -> dict[str, str]:
        parts: dict[str, list[object]] = {
            name: [] if definition.is_import else list(map(ast.dump, definition.statements))
            for name, definition in self.definitions.items()
        }
        for name, imports in self.imports.items():
            parts.setdefault(BODY if name == "*" else name, []).extend(imports)
        parts[BODY] += [*dict.fromkeys(load.module for load in self.loads), *self._declarations]
        parts[BODY] += self._decorators()
        return {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()}

    def name_at(self, line: int) -> str:
        """The definition that holds the line."""
        for name, definition in self.definitions.items():
            for statement in definition.statements if name != BODY else ():
                first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
                if first <= line <= (statement.end_lineno or first):
                    return name
        return BODY

    def _add(self, statement: ast.stmt, *, is_nested: bool = False) -> None:
        names: list[str] = []
        match statement:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names = [name]
            case ast.Import() | ast.ImportFrom():
                for name, taken in imports_of(statement):
                    self.imports[name].append(taken)
                    names += [name] if name != "*" else []
                self.loads += loads_of(statement)
                names = names or [BODY]
            case ast.Assign(targets) if all(isinstance(target, ast.Name) for target in targets):
                names = [ast.unparse(target) for target in targets]
            case ast.AnnAssign(ast.Name(name)):
                names = [name]
            case ast.Expr(ast.Constant(str())):
                names = ["__doc__"]
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
                names = [MAIN]
            case _:
                names = [] if is_nested else [BODY]
                for inner in _inner_statements(statement):
                    self._add(inner, is_nested=True)
        for name in names:
            self.definitions[name].statements.append(statement)

    def _decorators(self) -> Iterator[str]:
        """These run on import, and may register something. Triton's and a test's only describe."""
        for name, definition in self.definitions.items():
            for statement in () if is_test(name) else definition.statements:
                texts = map(ast.unparse, getattr(statement, "decorator_list", ()))
                yield from (f"{name} {text}" for text in texts if not text.startswith("triton."))


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from _inner_statements(child)


def imports_of(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    """Each name that the statement binds, with what it stands for."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            yield alias.asname or alias.name, Import(module, alias.name)
        else:
            top = alias.name.partition(".")[0]
            yield alias.asname or top, Import(alias.name if alias.asname else top)


def loads_of(statement: ast.Import | ast.ImportFrom) -> list[Import]:
    if isinstance(statement, ast.Import):
        return [Import(alias.name) for alias in statement.names]
    return [taken for _, taken in imports_of(statement)]


@dataclass
class Mentions:
    """What some statements refer to. A local variable counts like the global of its name."""

    chains: set[Chain] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)  # Those that could name a module.
    imports: list[ast.Import | ast.ImportFrom] = field(default_factory=list)


def mentions_in(statements: Iterable[ast.stmt]) -> Mentions:
    found, pending = Mentions(), list[ast.AST](statements)
    while pending:
        node, attributes = pending.pop(), list[str]()
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        match node:
            case ast.Name(name):
                found.chains.add((name, *attributes))
            case ast.Constant(str(text)) if re.fullmatch(r"\w+(\.\w+)*", text):
                found.strings.add(text)
            case ast.Import() | ast.ImportFrom():
                found.imports.append(node)
            case _:
                pending += ast.iter_child_nodes(node)
    return found
