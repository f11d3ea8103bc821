"""A fixture that outlives one test is set up and torn down during some test, whose fault it may not be."""

import contextlib
from collections import defaultdict
from collections.abc import Generator, Iterator

import pytest

from kernlane.contract.messages import Building
from kernlane.testing import internals
from kernlane.testing.channel import Channel

# On a report: the name of the shared fixture whose teardown failed in that phase.
FAILED_TEARDOWN = "kernlane_failed_teardown"


class SharedFixtures:
    """Tells the host which one is being set up or torn down, and keeps an xfail from hiding its teardown."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._tests_under: dict[object, list[pytest.Item]] = defaultdict(list)  # Of each collector.
        self._failed: str | None = None  # Until the end of the phase.
        internals.enclose_shared_teardowns(self._tearing_down)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            for collector in item.listchain()[:-1]:
                self._tests_under[collector].append(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        try:
            near = self._tests_under[request.node]
            users = tuple(item.nodeid for item in near if _shares(item, fixturedef, request))
        except internals.MissingInternalError as error:
            # It matters only if the fixture crashes, and the report of each crash then shows this output.
            self._channel.write(f"kernlane: {error}")
            users = ()
        self._channel.send(Building(self._channel.worker, fixturedef.argname, users))
        try:
            return (yield)
        finally:
            self._channel.send(Building(self._channel.worker))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._failed:
            # A fixture with parameters is torn down in the setup of the first test that needs the next.
            vars(report).pop("wasxfail", None)
            report.outcome = "failed"
            setattr(report, FAILED_TEARDOWN, self._failed)
            self._failed = None
        return report

    @contextlib.contextmanager
    def _tearing_down(self, name: str) -> Iterator[None]:
        self._channel.send(Building(self._channel.worker, name, teardown=True))
        try:
            yield
        except (pytest.skip.Exception, pytest.xfail.Exception):
            raise
        except BaseException:
            self._failed = self._failed or name
            raise
        finally:
            self._channel.send(Building(self._channel.worker))


def _shares(item: pytest.Item, fixture: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> bool:
    """Whether the test needs the very value that this request is for."""
    if not isinstance(item, pytest.Function):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    same_value = parameters.get(fixture.argname) is getattr(request, "param", None)
    return same_value and fixture in internals.fixture_definitions(item, fixture.argname)[-1:]
