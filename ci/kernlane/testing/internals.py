"""The private names of pytest, xdist and Triton that the test side relies on.

Each is looked up only when its feature needs it, and one that has gone raises an error which says so.
`quick_interpreter.py` is the exception: it patches only the versions of Triton that it knows.
"""

import functools
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import pytest


class MissingInternalError(Exception):
    """A release of a library has renamed or removed a private name."""

    def __init__(self, library: str, name: str, purpose: str) -> None:
        super().__init__(
            f"this {library} has no {name}, which kernlane needs to {purpose}; "
            f"upgrade kernlane, or use an earlier {library}"
        )


def _reach(owner: object, name: str, library: str, purpose: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), owner)
    except AttributeError:
        raise MissingInternalError(library, name, purpose) from None


def broken_conftest(error: Exception) -> Path | None:
    """The conftest.py that could not be imported, if that is what the error says."""
    purpose = "go on past a broken conftest.py"
    kind = _reach(sys.modules.get("_pytest"), "config.ConftestImportFailure", "pytest", purpose)
    return _reach(error, "path", "pytest", purpose) if isinstance(error, kind) else None


def load_initial_conftests(config: pytest.Config) -> None:
    _reach(config, "pytest_load_initial_conftests", "pytest", "go on past a broken conftest.py")(config)


def fixture_definitions(test: pytest.Function, name: str) -> Sequence[pytest.FixtureDef[object]]:
    """The test's fixtures of that name. The last overrides the others."""
    purpose = "tell which tests share a fixture that crashes"
    return tuple(_reach(test, "_fixtureinfo.name2fixturedefs", "pytest", purpose).get(name, ()))


def enclose_shared_teardowns(context: Callable[[str], AbstractContextManager[None]]) -> None:
    """Tear each shared fixture down inside the context, which is given its name."""
    finish = _reach(pytest, "FixtureDef.finish", "pytest", "tell a shared fixture's teardown from a test's")

    def enclosed(fixture: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        is_own = fixture.scope == "function" or fixture.cached_result is None
        with nullcontext() if is_own else context(fixture.argname):
            finish(fixture, request)

    pytest.FixtureDef.finish = enclosed  # type: ignore[method-assign, assignment]


def list_fixture_candidates_with(names_in: Callable[[object], list[str]]) -> None:
    """Replace `dir` for pytest's search for fixtures alone. A pytest that does not call it is only slower."""
    vars(sys.modules[pytest.FixtureDef.__module__])["dir"] = names_in


def tear_down(session: pytest.Session, keep_session: bool) -> None:
    """Tear down the fixtures that earlier tests have left, or all but those of the whole session."""
    until = _reach(session, "_setupstate.teardown_exact", "pytest", "run a test on several ranks")
    until(SimpleNamespace(listchain=lambda: [session]) if keep_session else None)


def parameter_index(request: pytest.FixtureRequest) -> int:
    if not hasattr(request, "param"):
        return 0
    return int(_reach(request, "param_index", "pytest", "seed a shared fixture that has parameters"))


def is_skip_by_decorator(error: BaseException) -> bool:
    purpose = "tell a decorator's skip from a test that ran out of memory"
    return isinstance(error, pytest.skip.Exception) and _reach(error, "_use_item_location", "pytest", purpose)


def worker_pipe(config: pytest.Config) -> int:
    """In a worker, the file descriptor through which it writes to its controller."""
    purpose = "notice that a worker has died"
    pipe = _reach(_interactor(config, purpose), "channel.gateway._io.outfile", "pytest-xdist", purpose)
    return int(pipe.fileno())


def filter_worker_events(config: pytest.Config, is_needed: Callable[[str, dict[str, Any]], bool]) -> None:
    """In a worker, send the controller only the events that pass, by their name and content."""
    purpose = "spare the controller the reports that nothing reads"
    interactor = _interactor(config, purpose)
    send = _reach(interactor, "sendevent", "pytest-xdist", purpose)
    interactor.sendevent = lambda name, **content: is_needed(name, content) and send(name, **content)


def _interactor(config: pytest.Config, purpose: str) -> Any:
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "WorkerInteractor":
            return plugin
    raise MissingInternalError("pytest-xdist", "WorkerInteractor", purpose)


def worker_process(node: object) -> "subprocess.Popen[bytes]":
    process = _reach(node, "gateway._io.popen", "pytest-xdist", "read a worker's exit code")
    return cast("subprocess.Popen[bytes]", process)


def set_exit_timeout(node: Any, seconds: float) -> None:
    # Setting a name that xdist no longer reads would succeed, so look for it first.
    _reach(node, "nodemanager.EXIT_TIMEOUT", "pytest-xdist", "give a worker time to exit")
    node.nodemanager.EXIT_TIMEOUT = seconds


def wrap_in_interpreter(name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function of Triton's interpreter. The wrapper gets the original, then its arguments."""
    interpreter, purpose = sys.modules["triton.runtime.interpreter"], "watch the interpreter"
    original = _reach(interpreter, name, "Triton", purpose)
    owner, _, attribute = name.rpartition(".")

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *args, **kwargs)

    setattr(getattr(interpreter, owner) if owner else interpreter, attribute, wrapped)


def forget_interpreted_source() -> None:
    """Have Triton's interpreter read each function's source again, if it has run any."""
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        _reach(interpreter, "InterpretedFunction.rewritten_fn", "Triton", "run a mutant").clear()


def tensor_memory_columns(kernel: object) -> int:
    """What a kernel takes, once it is compiled for a card that has tensor memory."""
    purpose = "check that a kernel fits in tensor memory"
    # Triton gives None if its compiler has not left the size where its Python code looks.
    if (columns := _reach(kernel, "metadata.tmem_size", "Triton", purpose)) is None:
        raise MissingInternalError("Triton", "value in metadata.tmem_size", purpose)
    return int(columns)
