"""See which of the project's functions, kernels and files a process uses, and on whose behalf."""

import contextlib
import functools
import importlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dis import opname
from importlib.machinery import SourceFileLoader
from os import fsdecode, getcwd  # Taken now, since tests mock them.
from os.path import isfile, normpath, realpath
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from kernlane.contract.traces import ALL, BODY, PROCESS, SESSION, VALUES, Trace, unit
from kernlane.testing.after_import import after_import
from kernlane.testing.tracing import marks
from kernlane.testing.tracing.probes import Probes

TEST = "(test)"  # As a user, whichever test is running.

_LRU_CACHE = type(functools.cache(len))
# These read source and list folders in order to import, collect, compile and show code.
_LOADERS = (
    "importlib._bootstrap",
    "importlib.metadata",
    "runpy",
    "zipimport",
    "tokenize",
    "linecache",
    "_pytest.",
    "kernlane.",
    "torch._",
)
_COLLECTORS = {"_pytest.pathlib", "_pytest.config"}  # These import tests and plugins by name.
# These start compilers and ask about the hardware, which runs none of the project's Python.
_TOOLCHAINS = ("triton.", "numpy.", "torch._", "torch.cuda", "torch.utils.cpp_", "ctypes.", "platform.")


class Tracer:
    """One for each test process, from before the first conftest.py until the process ends.

    Whatever is seen is credited to the `user`: a test, a shared fixture, or else the session. It is also
    linked to each caller that may keep the result for others, which is a cache or a module being imported.
    `take` hands over a test's share, with all else that is new.
    """

    def __init__(self, root: Path) -> None:
        self._roots = (f"{root}/", f"{realpath(root)}/")
        self._probes = Probes()
        self._user = SESSION
        self._links: dict[str, set[str]] = defaultdict(set)  # From users too.
        self._files: dict[str, str | None] = {}  # By a code object's file name. None is outside the project.
        self._watched: set[str] = set()
        self._unwatched: set[str] = set()
        self._packages: set[str] = set()
        self._caches: dict[tuple[str, Any], object] = {}  # Each `lru_cache`, with its counts when last read.
        self._kernels: set[CodeType] = set()  # Those seen since the probes were last armed.
        self._keepers: set[str] = set()  # The probes of those that this user has called.
        self._reported: dict[str, set[str]] = defaultdict(set)
        self._module_count = 0  # When `_packages` was last brought up to date.

    def start(self) -> None:
        for module in list(sys.modules.values()):
            if file := self._file_of(_path_of(module)):
                self._unwatched.add(file)
        marks.on_probe, marks.on_import = self._on_probe, self._on_import
        self._watch_imports()
        self._watch_events()
        after_import("triton.runtime.jit", lambda module: self._watch_launches(module.JITFunction))
        after_import("triton.runtime.interpreter", lambda m: self._watch_launches(m.InterpretedFunction))

    @contextlib.contextmanager
    def serving(self, user: str) -> Iterator[None]:
        outer = self._user
        self._turn_to(user)
        try:
            yield
        finally:
            self._turn_to(outer)

    def add(self, *units: str, user: str | None = None) -> None:
        self._links[user or self._user].update(units)

    def unit_of(self, code: CodeType) -> str | None:
        """The top-level definition that holds the code, if that is the project's."""
        file, name = self._file_of(code.co_filename), code.co_qualname.partition(".")[0]
        return file and unit(file, BODY if name.startswith("<") else name)

    def take(self, test: str) -> Trace:
        links, self._links = self._links, defaultdict(set)
        uses = links.pop(TEST, ())
        news = {owner: new for owner, used in links.items() if (new := self._news(owner, used))}
        watched, unwatched = self._news("watched", self._watched), self._news("unwatched", self._unwatched)
        return Trace(test, tuple(uses), news, watched, unwatched, self._new_packages())

    def absorb(self, trace: Trace) -> None:
        """Take over what a child process saw. It may have started others, but it is no longer unknown."""
        self._links[self._user].discard(PROCESS)
        self.add(*trace.uses)
        for owner, used in trace.links.items():
            self.add(*used, user=owner)
        self._watched.update(trace.watched)
        self._unwatched.update(trace.unwatched)
        self._packages.update(trace.packages)

    def _news(self, topic: str, known: set[str]) -> tuple[str, ...]:
        news = known - self._reported[topic]
        self._reported[topic] |= news
        return tuple(news)

    def _new_packages(self) -> tuple[str, ...]:
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            paths = {name: _path_of(module) for name, module in list(sys.modules.items()) if "." not in name}
            self._packages.update(name for name, path in paths.items() if path and not self._file_of(path))
        return self._news("packages", self._packages)

    def _turn_to(self, user: str) -> None:
        for (owner, cache), counts in list(self._caches.items()):
            if cache.cache_info() != counts:
                self._caches[owner, cache] = cache.cache_info()
                self.add(owner)
        self._user = user
        self._keepers.clear()
        self._rearm()

    def _rearm(self) -> None:
        self._kernels.clear()
        marks.rearm()

    def _see(self, *units: str) -> None:
        is_importing = False
        for code in self._own_callers():
            if probe := self._probes.of(code):
                for keeper in (probe.wraps or [probe.unit]) if probe.keeps_results else ():
                    self.add(*units, user=keeper)
            elif code.co_name == "<module>" and (body := self.unit_of(code)):
                self.add(*units, user=body)
                is_importing = True
                break
        # One file's import, as pytest collects it, is no business of the other files' tests.
        if not (is_importing and self._user == SESSION):
            self.add(*units)

    def _own_callers(self) -> Iterator[CodeType]:
        """The project's, up to pytest's last hook. Asking a frame for its code is slow, as it is audited."""
        frame: FrameType | None = sys._getframe(1)
        while frame and (names := frame.f_globals).get("__package__") != "pluggy":
            path = names.get("__file__")
            if type(path) is str and self._file_of(path):
                yield frame.f_code
            frame = frame.f_back

    def _on_probe(self, name: str) -> None:
        if probe := self._probes.by_name.get(name):
            self._see(probe.unit, *probe.wraps)
            # What this user has called already must be seen again, if a cache is to keep its result.
            if probe.keeps_results and name not in self._keepers:
                self._keepers.add(name)
                self._rearm()

    def _on_import(self, file: str, names: tuple[str, ...]) -> None:
        namespace = sys._getframe(1).f_globals
        for name in names:
            for layer in _layers(namespace.get(name)):
                if isinstance(layer, FunctionType):
                    self._probes.tag(layer, unit(file, name))
                else:
                    self._caches[unit(file, name), layer] = layer.cache_info()
        self._rearm()

    def _watch_imports(self) -> None:
        plain = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            # A subclass may rewrite the code in a way of its own.
            if type(loader) is not SourceFileLoader or not (file := self._file_of(loader.path)):
                return plain(loader, fullname)
            self._watched.add(file)
            return self._probes.compile(loader.get_data(loader.path), loader.path, file)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        import_module = importlib.import_module

        @functools.wraps(import_module)
        def import_and_see(*args: Any, **kwargs: Any) -> Any:
            """A module that is loaded already raises no event."""
            __tracebackhide__ = True
            module = import_module(*args, **kwargs)
            if _caller() not in _COLLECTORS and (file := self._file_of(_path_of(module))):
                self._see(unit(file, VALUES))
            return module

        importlib.import_module = import_and_see

    def _watch_launches(self, kernel_class: Any) -> None:
        """Triton compiles device code from its source, so no probe runs there."""
        run = kernel_class.run

        @functools.wraps(run)
        def run_and_see(*args: Any, **kwargs: Any) -> Any:
            # The kernel itself, and any device function that it is given.
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, kernel_class) and (code := argument.fn.__code__) not in self._kernels:
                    self._kernels.add(code)
                    self._see(*filter(None, [self.unit_of(code)]))
            return run(*args, **kwargs)

        kernel_class.run = run_and_see

    def _watch_events(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "exec": self._on_exec,
            "open": self._on_open,
            **dict.fromkeys(["os.listdir", "os.scandir"], self._on_listing),
            **dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"], self._on_process),
        }

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        sys.addaudithook(on_event)

    def _on_exec(self, code: object) -> None:
        file = self._file_of(code.co_filename) if isinstance(code, CodeType) else None
        if not file:
            # What is run from a string, such as an example in the docs, may name anything.
            if _caller() == "doctest" or self._file_of(next(_callers()).f_code.co_filename):
                self._see(PROCESS)
            return
        # The interpreter compiles each kernel again, under its file's name.
        if _caller().startswith("triton."):
            return
        if file not in self._watched:
            self._unwatched.add(file)
        self._rearm()
        if _caller() == "runpy":  # It runs the file anew for each caller.
            self.add(unit(file, ALL))
        # A module is loaded once, so the next to ask for it by a computed name would go unseen.
        elif importer := next(filter(None, (self.unit_of(frame.f_code) for frame in _callers())), None):
            self.add(unit(file, BODY if _is_import_statement() else VALUES), user=importer)

    def _on_open(self, path: Any, mode: object, flags: int) -> None:
        if isinstance(path, int):
            # Its way of starting a process raises no event of its own.
            if _caller().startswith("multiprocessing."):
                self._see(PROCESS)
        elif not flags & os.O_WRONLY and (name := self._name_of(path)) and not _caller().startswith(_LOADERS):
            self._see(name)

    def _on_listing(self, path: Any) -> None:
        name = None if isinstance(path, int) else self._name_of(f"{fsdecode(path or '.')}/_")
        if name and not _caller().startswith(_LOADERS):
            self._see(name.removesuffix("_") or "./")

    def _on_process(self, *arguments: object) -> None:
        for module in map(_module_of, _callers()):
            if f"{module}.".startswith(_TOOLCHAINS) or module == "torch":
                return
            if module.partition(".")[0] not in sys.stdlib_module_names:
                break
        # A change to prose affects only those that read it, as a process does whose command names it.
        words = [] if module.startswith("kernlane.") else re.findall(r"[\w./-]+\.\w+", str(arguments[:2]))
        self._see(PROCESS, *(name for word in words if isfile(word) and (name := self._name_of(word))))  # noqa: PTH113

    def _file_of(self, path: str) -> str | None:
        if path not in self._files:
            self._files[path] = self._name_of(realpath(path)) if path and not path.startswith("<") else None
        return self._files[path]

    def _name_of(self, path: Any) -> str | None:
        """The path from the project's root. Packages that are installed there are not the project's."""
        name = fsdecode(path)
        with contextlib.suppress(OSError):  # The working directory may be gone.
            name = normpath(name if name.startswith("/") else f"{getcwd()}/{name}")  # noqa: PTH109
        root = next((root for root in self._roots if name.startswith(root)), None)
        return name.removeprefix(root) if root and "/site-packages/" not in name[len(root) - 1 :] else None


def _layers(definition: Any) -> Iterator[Any]:
    """The functions and caches that it is made of, or for a class, that its methods are."""
    for layer in list(vars(definition).values()) if issubclass(type(definition), type) else [definition]:
        seen = []
        while type(layer) in (FunctionType, _LRU_CACHE, staticmethod, classmethod) and layer not in seen:
            seen.append(layer)
            if type(layer) in (FunctionType, _LRU_CACHE):
                yield layer
            layer = getattr(layer, "__wrapped__", None)


def _path_of(module: object) -> str:
    """Asks the module nothing, since a lazy one would load."""
    path = (
        object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, ModuleType) else ""
    )
    return path if isinstance(path, str) else ""


def _callers() -> Iterator[FrameType]:
    """From the innermost, without the tracer's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _caller() -> str:
    """The module that caused the event. pathlib acts for others."""
    return next((name for name in map(_module_of, _callers()) if not name.startswith("pathlib")), "")


def _is_import_statement() -> bool:
    """Whether that is what asked for the module that is being loaded."""
    asker = next(f for f in _callers() if not _module_of(f).startswith(("importlib._", "_pytest.assertion")))
    return opname[asker.f_code.co_code[asker.f_lasti]] == "IMPORT_NAME"
