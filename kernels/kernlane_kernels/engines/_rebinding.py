"""Replacing an engine's plain functions, for which it has no registry."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._fallback import LOG, Function, serve

Replacements = Mapping[str, Mapping[str, Function]]
"""Our functions, by the engine's module that defines each and by its name there."""


class Rebinder(importlib.abc.MetaPathFinder):
    """Replaces functions as their module is imported, since importing a model early may start CUDA."""

    def __init__(self) -> None:
        self.replacements: dict[str, Mapping[str, Function]] = {}
        self._searching: set[str] = set()

    def add(self, replacements: Replacements) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in replacements.keys() - self.replacements.keys():
            self.replacements[name] = replacements[name]
            if module := sys.modules.get(name):
                self._rebind(module)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self.replacements or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_rebind(module: ModuleType) -> None:
                execute(module)
                self._rebind(module)

            spec.loader.exec_module = execute_and_rebind  # type: ignore[method-assign]
        return spec

    def _rebind(self, module: ModuleType) -> None:
        """In the module, and wherever the engine has already imported a function from it."""
        engine = module.__name__.partition(".")[0]
        importers = [m for name, m in sys.modules.copy().items() if m and name.partition(".")[0] == engine]
        for name, ours in self.replacements[module.__name__].items():
            if (theirs := vars(module).get(name)) is None:
                LOG.warning("kernlane cannot replace %s.%s, which this version lacks", module.__name__, name)
                continue
            switch = _switch(ours, theirs)
            for names in map(vars, (module, *importers)):
                names.update({alias: switch for alias, value in names.items() if value is theirs})


def _switch(ours: Function, theirs: Function) -> Function:
    @wraps(theirs, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return serve(ours, theirs, *args, **kwargs)

    return call


REBINDER = Rebinder()
