"""Act on a module as soon as the tests import it, so that we need not import it ourselves."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def imported(name: str) -> ModuleType | None:
    """The module, if it is loaded. A mock or a stub that a test has put in its place does not count."""
    module = sys.modules.get(name)
    return module if getattr(module, "__spec__", None) else None


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back now, or else once the module has been imported.

    The finder stays for good, since some libraries remove their own by its place in the list.
    """
    if module := imported(name):
        callback(module)
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._asking_the_others = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._asking_the_others:
            return None
        self._asking_the_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking_the_others = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_call(module: ModuleType) -> None:
                load(module)
                self._callback(module)

            spec.loader.exec_module = load_and_call  # type: ignore[method-assign]
        return spec
