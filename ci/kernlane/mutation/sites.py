"""Find the `@triton.jit` functions of a file, and write out each fault that fits them as a mutant."""

import ast
import hashlib
import tokenize
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kernlane.contract.mutants import block_starts, block_units
from kernlane.mutation.faults import DeviceFunction, Fault, Node, faults_in
from kernlane.mutation.mutant import Mutant
from kernlane.selection.outline import imports_of
from kernlane.util.errors import UsageError


@dataclass(frozen=True)
class KernelFile:
    name: str  # From the project's root.
    lines: list[str]
    functions: list[DeviceFunction]

    @classmethod
    def read(cls, root: Path, name: str) -> Self:
        try:
            with tokenize.open(root / name) as file, warnings.catch_warnings(action="ignore"):
                module = ast.parse(text := file.read())
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{name} cannot be parsed: {error}; fix it, or name other paths") from None
        return cls(name, text.split("\n"), list(_device_functions(module)))

    def mutants(self) -> Iterator[Mutant]:
        seen, made = Counter[str](), set[tuple[int, str]]()
        for function in self.functions:
            blocks = self._blocks(function.tree)
            for fault in faults_in(function):
                holders: list[ast.AST] = [fault.node, *function.around(fault.node)]
                statement = next(node for node in holders if isinstance(node, ast.stmt))
                new = self._spelling(fault, holders[: holders.index(statement)])
                before, after = self._splice(fault.node, new)
                if (fault.node.lineno, after) in made:
                    continue
                made.add((fault.node.lineno, after))
                change = f"{fault.kind}: `{ast.unparse(fault.node)}` → `{ast.unparse(fault.replacement)}`"
                header = ast.unparse(statement).partition("\n")[0]
                seen[identity := f"{self.name} {function.tree.name} {header} {change}"] += 1
                digest = hashlib.sha256(f"{identity} {seen[identity]}".encode()).hexdigest()
                yield Mutant(
                    id=f"{function.tree.name}-{digest[:6]}",
                    file=self.name,
                    function=function.tree.name,
                    line=fault.node.lineno,
                    kind=fault.kind,
                    change=change,
                    before=before,
                    after=after,
                    block=blocks[statement],
                    needs_card=fault.needs_card,
                )

    def _blocks(self, function: ast.FunctionDef) -> dict[ast.stmt, str]:
        starts = zip(block_starts(function), block_units(self.name, function), strict=True)
        return {statement: unit for (statements, place), unit in starts for statement in statements[place:]}

    def _spelling(self, fault: Fault, expressions: list[ast.AST]) -> str:
        """The replacement's text, with the node's number of lines. `expressions` hold it, innermost first."""
        node, text = fault.node, ast.unparse(fault.replacement)
        breaks = (node.end_lineno or node.lineno) - node.lineno
        if isinstance(node, ast.stmt):
            return text + "\n" * breaks
        enclosed = "(" + text + "\n" * breaks + ")"
        whole = next(each for each in reversed(expressions) if isinstance(each, ast.expr))
        head = self._between(whole.lineno, whole.col_offset, node.lineno, node.col_offset)
        tail = self._between(node.end_lineno, node.end_col_offset, whole.end_lineno, whole.end_col_offset)
        is_safe = not breaks and _meaning(head + text + tail) == _meaning(head + enclosed + tail)
        return text if is_safe else enclosed

    def _splice(self, node: Node, new: str) -> tuple[str, str]:
        """The node's lines as they are, and with the new text in its place."""
        head = self._between(node.lineno, 0, node.lineno, node.col_offset)
        tail = self._between(node.end_lineno, node.end_col_offset, node.end_lineno, None)
        return self._between(node.lineno, 0, node.end_lineno, None), head + new + tail

    def _between(self, first: int | None, start: int | None, last: int | None, end: int | None) -> str:
        """`ast` counts columns in bytes."""
        lines = [line.encode() for line in self.lines[(first or 1) - 1 : last]]
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][start:]
        return b"\n".join(lines).decode()


def _meaning(expression: str) -> str | None:
    try:
        return ast.dump(ast.parse(f"({expression})"))
    except SyntaxError:
        return None


def _device_functions(module: ast.Module) -> Iterator[DeviceFunction]:
    statements = [node for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom)]
    origins = {
        name: f"{taken.module}.{taken.name}" for node in statements for name, taken in imports_of(node)
    }
    language = next((name for name, to in origins.items() if to.strip(".") == "triton.language"), "tl")

    def is_jit(decorator: ast.expr) -> bool:
        first, dot, rest = ast.unparse(getattr(decorator, "func", decorator)).partition(".")
        name = origins.get(first, first) + dot + rest
        return "triton" in name and name.endswith(".jit")

    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef) and any(map(is_jit, node.decorator_list)):
            yield DeviceFunction(node, language)
