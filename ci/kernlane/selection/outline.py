"""Cut a Python file into its top-level definitions, each with a digest and the names that it mentions.

A digest is of the syntax tree, so comments and layout are no part of it. All pure.
"""

import ast
import hashlib
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kernlane.contract.traces import BODY, head

Chain = tuple[str, ...]  # `a.b.c`
MAIN = "__main__"
EFFECTS = "(effects)"  # The statements that an import runs for what they do, such as setting a default dtype.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DECLARATION = re.compile(rb"#[ \t]*kernlane:.*")  # A script's needs.
# Calls and decorators that only describe. Any other may register something, or fail.
_INERT = re.compile(
    r"(triton|tl|math|pytest)\..*|range|tuple|list|dict|set|frozenset|len|min|max|int|float|dataclass"
)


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


class Outline:
    """Raises SyntaxError or ValueError for a file that this Python cannot read."""

    def __init__(self, source: bytes) -> None:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
        self._declarations = _DECLARATION.findall(source)
        self.definitions: dict[str, Definition] = defaultdict(Definition, {BODY: Definition()})
        self.imports: dict[str, list[Import]] = defaultdict(list)  # By the name that each binds, or "*".
        self.loads: list[Import] = []  # What importing this file imports.
        self._effects: list[object] = []
        self._statements: list[tuple[ast.stmt, list[str]]] = []  # Each with the names that it binds.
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
        parts[BODY] += [*self._acts_on_import(), *self._early_uses()]
        parts[EFFECTS] = self._effects
        for name, definition in self.definitions.items():
            if name != BODY and definition.is_function and not self.is_test(name):
                parts[head(name)] = [_head_text(statement) for statement in definition.statements]
        return {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()}

    def is_test(self, name: str) -> bool:
        """By pytest's usual rule. A fixture may have such a name too."""
        statements = self.definitions[name].statements
        decorators = (ast.unparse(d) for each in statements for d in getattr(each, "decorator_list", ()))
        return name.startswith(("test", "Test")) and not any(
            re.match(r"[\w.]*fixture", d) for d in decorators
        )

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
                if _has_effect(statement):  # Setting a variable before an import is not as setting it after.
                    self._effects += [ast.dump(statement), sorted({load.module for load in self.loads})]
                for inner in _inner_statements(statement):
                    self._add(inner, is_nested=True)
        self._statements.append((statement, names))
        for name in names:
            self.definitions[name].statements.append(statement)

    def _acts_on_import(self) -> Iterator[str]:
        """The definitions that do more than bind a name, without the insides of their functions."""
        for statement, names in self._statements:
            if any(name not in (BODY, MAIN) and not self.is_test(name) for name in names):
                parts = list(_run_on_import(statement))
                if any(not _INERT.fullmatch(ast.unparse(callee)) for callee in _callees(statement, parts)):
                    yield from (*names, *map(ast.dump, parts))

    def _early_uses(self) -> Iterator[tuple[str, str, int]]:
        """The order of statements matters where one uses a name that a later one binds."""
        pending = Counter(name for _, names in self._statements for name in names)
        for statement, names in self._statements:
            used = {chain[0] for chain in mentions_in(_run_on_import(statement)).chains} - set(names)
            yield from ((names[0], name, pending[name]) for name in sorted(used) if names and pending[name])
            pending.subtract(names)


def _run_on_import(statement: ast.stmt) -> Iterator[ast.AST]:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            yield from (ast.Constant(statement.name), *statement.decorator_list, statement.args)
            yield from filter(None, [statement.returns])
        case ast.ClassDef():
            yield from (*statement.decorator_list, *statement.bases, *statement.keywords)
            yield from (part for inner in statement.body for part in _run_on_import(inner))
        case ast.Expr(ast.Constant()):
            pass
        case _:
            yield statement


def _callees(statement: ast.stmt, parts: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """A base class hears of its subclasses. What Triton's decorators get matters only to the kernel."""
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        yield from (each.func if isinstance(each, ast.Call) else each for each in statement.decorator_list)
    if isinstance(statement, ast.ClassDef):
        yield from (*statement.bases, *statement.keywords)
    if not isinstance(statement, _FUNCTIONS):
        yield from (node.func for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))


def _head_text(function: ast.stmt) -> list[str | None]:
    assert isinstance(function, _FUNCTIONS)
    return [ast.get_docstring(function), *map(ast.dump, _run_on_import(function))]


def _has_effect(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(callee)):
            return not ast.unparse(callee).startswith("pytest.")
        case ast.Assign(targets):
            return any(isinstance(target, ast.Attribute | ast.Subscript) for target in targets)
    return isinstance(statement, ast.AugAssign) and not isinstance(statement.target, ast.Name)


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


def mentions_in(statements: Iterable[ast.AST]) -> Mentions:
    found, pending = Mentions(), list(statements)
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
