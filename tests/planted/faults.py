"""Seeded faults of one line each, in this repository's device code, wrappers and references."""

import ast
import random
from dataclasses import dataclass
from pathlib import Path

_SWAPS = {
    ast.Add: ("+", "-"),
    ast.Sub: ("-", "+"),
    ast.Mult: ("*", "+"),
    ast.Div: ("/", "*"),
    ast.Lt: ("<", ">="),
    ast.LtE: ("<=", ">"),
    ast.Gt: (">", "<="),
    ast.GtE: (">=", "<"),
    ast.Eq: ("==", "!="),
    ast.NotEq: ("!=", "=="),
}


@dataclass(frozen=True)
class Fault:
    file: str
    line: int
    text: str  # The line, with the fault in it.

    def __str__(self):
        return f"{self.file}:{self.line}: {self.text.strip()}"

    @property
    def kind(self):
        if self.file.startswith("refs/"):
            return "reference"
        return "device code" if Path(self.file).name.startswith(("_kernel", "_device")) else "wrapper"

    def plant(self, root):
        lines = (root / self.file).read_text().split("\n")
        lines[self.line - 1] = self.text
        (root / self.file).write_text("\n".join(lines))


def draw_faults(root, count, seed):
    """The three kinds take turns. No top-level definition gets two."""
    chance, by_kind = random.Random(seed), {}
    for path in sorted([*root.glob("kernels/**/*.py"), *root.glob("refs/**/*.py")]):
        source = path.read_text()
        for definition in ast.parse(source).body:
            if faults := list(_faults_in(definition, str(path.relative_to(root)), source.split("\n"))):
                by_kind.setdefault(faults[0].kind, []).append(chance.choice(faults))
    drawn = [chance.sample(faults, len(faults)) for faults in by_kind.values()]
    turns = sorted((turn, kind) for kind, faults in enumerate(drawn) for turn in range(len(faults)))
    return [drawn[kind][turn] for turn, kind in turns[:count]]


def _faults_in(definition, file, lines):
    # A loop that never ends would hold the card.
    loops = [node for node in ast.walk(definition) if isinstance(node, ast.While)]
    for node in () if loops else ast.walk(definition):
        match node:
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                old, new = _SWAPS.get(type(operator), ("", ""))
                line = lines[left.end_lineno - 1].encode()
                start, end = left.end_col_offset, right.col_offset
                if old and left.end_lineno == right.lineno:
                    between = line[start:end].replace(old.encode(), new.encode())
                    yield Fault(file, right.lineno, (line[:start] + between + line[end:]).decode())
