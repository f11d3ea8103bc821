"""Add to each test's trace the blocks of device code that Triton's interpreter ran for it."""

import ast
import builtins
from collections.abc import Callable
from typing import Any

import pytest

from kernlane.contract.mutants import block_starts, block_units
from kernlane.testing.after_import import after_import
from kernlane.testing.internals import wrap_in_interpreter
from kernlane.testing.tracing.plugin import TRACER

_REPORT = "__kernlane_block__"


def pytest_configure(config: pytest.Config) -> None:
    if tracer := config.stash.get(TRACER, None):
        setattr(builtins, _REPORT, tracer.add)
        after_import(
            "triton.runtime.interpreter",
            lambda _: wrap_in_interpreter("FunctionRewriter._transform_ast", _add_probes),
        )


def _add_probes(transform: Callable[..., ast.Module], rewriter: Any, source: str) -> ast.Module:
    module = transform(rewriter, source)
    written, rewritten = ast.parse(source).body[0], module.body[0]
    assert isinstance(written, ast.FunctionDef)
    assert isinstance(rewritten, ast.FunctionDef)
    blocks = zip(block_units(rewriter.fn.__code__.co_filename, written), block_starts(rewritten), strict=True)
    for name, (statements, place) in reversed(list(blocks)):
        probe = ast.Expr(ast.Call(ast.Name(_REPORT, ast.Load()), [ast.Constant(name)], []))
        statements.insert(place, ast.fix_missing_locations(ast.copy_location(probe, statements[place])))
    return module
