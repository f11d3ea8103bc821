"""Show Triton a mutant in place of a file, and tell when Triton refuses it."""

import linecache
import traceback
from pathlib import Path
from typing import Any

from kernlane.contract.mutants import Patch
from kernlane.testing import internals

_COMPILER_ERRORS = {"CompilationError", "OutOfResources", "PTXASError"}


class PatchedSource:
    """Triton compiles and interprets a function from the lines that `inspect` gets from `linecache`.

    So a copy in memory is enough. It stands for every file with the same text, such as an installed one.
    """

    def __init__(self, root: Path, patch: Patch) -> None:
        self.was_read = False
        self._get_lines = linecache.getlines
        self._original = self._get_lines(str(root / patch.file))
        lines = [f"{line}\n" for line in patch.text.split("\n")]
        self._patched = self._original.copy()
        self._patched[patch.start - 1 : patch.start - 1 + len(lines)] = lines
        linecache.getlines = self._lines_of
        internals.forget_interpreted_source()

    def _lines_of(self, filename: str, module_globals: dict[str, Any] | None = None) -> list[str]:
        if (lines := self._get_lines(filename, module_globals)) != self._original:
            return lines
        self.was_read = True
        return self._patched


def is_compile_error(error: BaseException) -> bool:
    """The interpreter compiles nothing, but it makes the compiler's checks of names, types and shapes."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = {kind.__name__ for each in chain for kind in type(each).__mro__}
    frames = [frame for frame, _ in traceback.walk_tb(chain[-1].__traceback__)]
    if "InterpreterError" in kinds:
        # The builder's `create_` methods stand for the card's instructions.
        return not any(frame.f_code.co_name.startswith("create_") for frame in frames)
    in_a_pass = any(frame.f_globals.get("__name__") == "triton.compiler.compiler" for frame in frames)
    return bool(kinds & _COMPILER_ERRORS) or (in_a_pass and frames[-1].f_code.co_name.startswith("make_"))
