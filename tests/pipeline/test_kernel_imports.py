"""What the kernels' source imports. In `tests/kernels`, every comment would affect tests that read it."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "kernels" / "kernlane_kernels"
MODULES = {file.relative_to(PACKAGE): ast.parse(file.read_text()) for file in PACKAGE.glob("*/**/*.py")}


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.alias | ast.Attribute):
            yield ast.unparse(node)


def test_no_family_imports_another():
    crossings = {
        (path.parts[0], (node.module or node.names[0].name).split(".")[0])
        for path, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts)
    }
    assert {imported for folder, imported in crossings if folder != "engines"} == {"_common"}, crossings
    assert not any(name.startswith("kernlane") for tree in MODULES.values() for name in dotted_names(tree))


def test_only_two_modules_use_private_names_of_torch_or_triton():
    private = re.compile(r"(torch|triton|tl)(\.\w+)*\._(?!_)")
    users = {path.name for path, tree in MODULES.items() if any(map(private.match, dotted_names(tree)))}
    assert users == {"watch.py", "written_views.py"}
