"""A pytest plugin that a run adds with `-p`. It tells the tracer whom it serves, and stores the traces."""

import inspect
import io
import json
import re
from collections.abc import Generator
from pathlib import Path

import pytest

from kernlane.contract import layout
from kernlane.contract.traces import ALL, HELPERS, PROCESS, SESSION, fixture_unit, unit
from kernlane.testing.children import CHILD_OUTCOME
from kernlane.testing.tracing.tracer import TEST, Tracer
from kernlane.util.typed_data import plain

TRACER = pytest.StashKey[Tracer]()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    if not early_config.known_args_namespace.kernlane_rank:
        early_config.stash[TRACER] = tracer = Tracer(early_config.rootpath)
        tracer.start()
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    if tracer := config.stash.get(TRACER, None):
        config.pluginmanager.register(Traces(tracer, config.getoption("kernlane_job").parent))


class Traces:
    """A test that crashes leaves no trace, and a test with no trace is never left out."""

    def __init__(self, tracer: Tracer, folder: Path) -> None:
        self._tracer = tracer
        # Tests mock files and `json`.
        self._file, self._to_json = io.FileIO(folder / layout.TRACES, "a"), json.JSONEncoder().encode

    def pytest_sessionstart(self) -> None:
        """A test can also ask for a fixture as it runs, and get one that is set up already."""
        get = pytest.FixtureRequest.getfixturevalue

        def getfixturevalue(request: pytest.FixtureRequest, argname: str) -> object:
            __tracebackhide__ = True
            self._tracer.add(fixture_unit(argname))
            return get(request, argname)

        pytest.FixtureRequest.getfixturevalue = getfixturevalue  # type: ignore[method-assign, assignment]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """pytest calls the project's hooks by their names alone."""
        manager = session.config.pluginmanager
        for plugin in manager.get_plugins():
            for hook in manager.get_hookcallers(plugin) or ():
                for implementation in hook.get_hookimpls():
                    if implementation.plugin is plugin:
                        self._add_function(implementation.function, SESSION)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        file, _, name = item.nodeid.partition("::")
        with self._tracer.serving(TEST):
            if isinstance(item, pytest.Function) and name:
                self._tracer.add(unit(file, re.split(r"::|\[|@", name)[0]), unit(file, HELPERS))
            elif name:  # A doctest, or a plugin's own kind of test. pytest has read its file for it.
                self._tracer.add(file, unit(file, ALL), PROCESS)
            else:
                self._tracer.add(unit(file, ALL))
            self._tracer.add(*map(fixture_unit, getattr(item, "fixturenames", ())))
            outcome = yield
            if (child := item.stash.get(CHILD_OUTCOME, None)) and child.aftermath.trace:
                self._tracer.absorb(child.aftermath.trace)
        # A worker that was killed may have left half a line.
        self._file.write(f"\n{self._to_json(plain(self._tracer.take(item.nodeid)))}\n".encode())
        return outcome

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._add_function(fixturedef.func)
            return (yield)
        with self._tracer.serving(fixture_unit(fixturedef.argname)):
            self._add_function(fixturedef.func)
            return (yield)

    def _add_function(self, function: object, user: str | None = None) -> None:
        code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
        if code and (name := self._tracer.unit_of(code)):
            self._tracer.add(name, user=user)
