"""In each worker: turn a test's phases into one result, and send it the moment the test ends."""

import copy
import re
import time
import traceback
from collections.abc import Generator
from dataclasses import replace

import pytest

from kernlane.contract import sanitizer
from kernlane.contract.layout import MAIN
from kernlane.contract.messages import Building, Finished, Job
from kernlane.model.results import CompiledKernel, Result, State
from kernlane.testing import internals
from kernlane.testing.after_test import Aftermath, take_aftermath
from kernlane.testing.channel import Channel
from kernlane.testing.gpu import ran_out_of_memory
from kernlane.testing.outcome import message_of, state_of
from kernlane.testing.requires import SKIP_IS_DECLARED
from kernlane.testing.script_item import DUMP_SECONDS, ScriptItem
from kernlane.util.text import clip, printable, tail

COMPILED = pytest.StashKey[list[CompiledKernel]]()

_BLAMES_MEMORY = re.compile(r"(?i:out of memory)|\bOOM\b")
# The sanitizer prints from its own process, so its words can trail the kernel that they are about.
_SANITIZER_LAG = 0.1


class Recorder:
    """A pytest plugin that follows one test at a time.

    As a test starts, it tells the host and forgets the last one. While the test runs, it gathers the
    reports of its phases, and notes whether any ran out of memory. At the end it sends one result, and
    retires the process if the test has left it unfit for another.
    """

    def __init__(self, job: Job, channel: Channel) -> None:
        self._job = job
        self._channel = channel
        self._reports: list[pytest.TestReport] = []
        self._out_of_memory = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._reports, self._out_of_memory = [], False
        self._channel.begin(item.nodeid, self._limit(item))
        started = time.monotonic()
        try:
            outcome = yield
        except BaseException as error:
            # `pytest.exit`, KeyboardInterrupt or an error inside pytest, which would end every worker.
            self._channel.write(traceback.format_exc())
            self._conclude(item, started, stopped_by=error)
            raise
        self._conclude(item, started)
        return outcome

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        try:
            users = tuple(item.nodeid for item in request.session.items if _shares(item, fixturedef, request))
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
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, object, object]:
        # Look twice: other plugins replace the error, and only then does a unittest case have one.
        self._out_of_memory |= _lacked_memory(call)
        report = yield
        self._out_of_memory |= _lacked_memory(call)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_subtest = hasattr(report, "context")
        if not (is_subtest and report.passed):
            self._reports.append(copy.copy(report))
        if report.failed:
            # xdist would carry 50 MB to its controller, and cannot carry a lone surrogate at all.
            report.longrepr = printable(clip(report.longreprtext))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str]:
        return report.outcome, "", ""  # No dots or letters among the test's output.

    @pytest.hookimpl(trylast=True)
    def pytest_exception_interact(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if isinstance(report, pytest.TestReport):
            self._channel.arm()  # pytest has just cancelled the timer, in case a debugger follows.

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._channel.worker == MAIN:
            self._channel.send(Finished(bool(session.shouldfail), session.config.getoption("maxfail") or 0))

    def _limit(self, item: pytest.Item) -> float:
        if isinstance(item, ScriptItem):
            return self._job.timeout + 2 * DUMP_SECONDS  # It enforces the timeout itself.
        mark = item.get_closest_marker("timeout")
        asked = (mark.args[0] if mark.args else mark.kwargs.get("timeout")) if mark else None
        return max(self._job.timeout, float(asked or 0))

    def _conclude(self, item: pytest.Item, started: float, stopped_by: BaseException | None = None) -> None:
        aftermath = take_aftermath(out_of_memory=self._out_of_memory)
        seconds = round(time.monotonic() - started, 3)
        result = self._result(item, seconds, item.aftermath if isinstance(item, ScriptItem) else aftermath)
        if stopped_by:
            result = _worsened(result, State.CRASHED, f"the test stopped pytest with {stopped_by!r}")
        if findings := self._sanitizer_findings():
            result = _worsened(result, State.FAILED, f"{self._job.sanitize}: {findings}")
        if result.state.is_bad:
            result = replace(result, output=self._channel.output())
        for report in self._reports:
            if report.failed:
                self._channel.write(f"{report.longreprtext}\n{report.caplog}")
        self._channel.end(result, retire=bool(aftermath.gpu_fault or findings or stopped_by))

    def _result(self, item: pytest.Item, seconds: float, aftermath: Aftermath) -> Result:
        reports = sorted(self._reports, key=lambda report: state_of(report).rank)
        state = state_of(reports[0]) if reports else State.MISSING
        if state is State.PASSED and not any(report.when == "call" for report in reports):
            state = State.MISSING  # Only its fixtures ran, as under --setup-only.
        if isinstance(item, ScriptItem):
            state = state.or_worse(item.state)
        result = Result(
            item.nodeid,
            state,
            seconds,
            message=clip("\n\n".join(filter(None, map(message_of, reports)))),
            undeclared_skip=state is State.SKIPPED and SKIP_IS_DECLARED not in item.stash,
            out_of_memory=aftermath.out_of_memory and not state.is_pass,
            teardown_failed=any(report.failed and report.when == "teardown" for report in reports),
            peak_gpu_bytes=aftermath.peak_gpu_bytes,
            tolerance_used=aftermath.tolerance_used,
            kernels=tuple(item.stash.get(COMPILED, [])),
        )
        if aftermath.gpu_fault:
            return _worsened(result, State.CRASHED, f"the test left the GPU unusable: {aftermath.gpu_fault}")
        if result.out_of_memory and state in (State.SKIPPED, State.XFAILED):
            return _worsened(result, State.FAILED, "the test ran out of memory, which is no reason to skip")
        return result

    def _sanitizer_findings(self) -> str:
        if not self._job.sanitize:
            return ""
        size = None
        while size != (size := self._channel.log.stat().st_size):
            time.sleep(_SANITIZER_LAG)
        return sanitizer.findings(tail(self._channel.log, self._channel.offset))


def _lacked_memory(call: pytest.CallInfo[None]) -> bool:
    error = call.excinfo.value if call.excinfo else None
    gave_up = call.when == "call" and isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
    if error and gave_up and _BLAMES_MEMORY.search(str(error)):
        # `@unittest.skip` also skips in the call, but the test never ran, so nothing led up to the error.
        return bool(error.__context__) or not internals.is_skip_by_decorator(error)
    return ran_out_of_memory(error)


def _shares(item: pytest.Item, fixture: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> bool:
    """Whether the test needs the very value that this request is for."""
    definitions = (
        internals.fixture_definitions(item, fixture.argname) if isinstance(item, pytest.Function) else ()
    )
    if fixture not in definitions[-1:] or request.node not in item.listchain():
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get(fixture.argname) is getattr(request, "param", None)


def _worsened(result: Result, state: State, reason: str) -> Result:
    return replace(
        result,
        state=result.state.or_worse(state),
        message=clip(f"{reason}\n\n{result.message}".strip()),
        undeclared_skip=False,
    )
