"""In each worker: turn a test's phases into one result, and send it the moment the test ends."""

import copy
import traceback
from collections.abc import Generator
from dataclasses import replace

import pytest

from kernlane.contract import sanitizer
from kernlane.contract.layout import MAIN
from kernlane.contract.messages import Finished, Job
from kernlane.model.results import CompiledKernel, Result, State
from kernlane.model.samples import MeasuredRow
from kernlane.testing import gpu
from kernlane.testing.after_test import take_aftermath
from kernlane.testing.channel import Channel
from kernlane.testing.children import CHILD_OUTCOME, DUMP_SECONDS, ChildOutcome
from kernlane.testing.outcome import message_of, state_of
from kernlane.testing.remarks import DECLARED_SKIP, OUT_OF_MEMORY
from kernlane.testing.requires import time_limit
from kernlane.testing.script_item import ScriptItem
from kernlane.testing.shared_fixtures import FAILED_TEARDOWN
from kernlane.util.text import clip, printable

COMPILED = pytest.StashKey[list[CompiledKernel]]()
MEASURED = pytest.StashKey[list[MeasuredRow]]()

# The sanitizer prints from its own process, so its words can trail the kernel that they are about.
_SANITIZER_LAG = 0.1


class Recorder:
    """A pytest plugin that follows one test at a time.

    As a test starts, it tells the host and forgets the last one. While the test runs, it gathers the
    reports of its phases. At the end it sends one result, and retires the process if the test has left it
    unfit for another.
    """

    def __init__(self, job: Job, channel: Channel) -> None:
        self._job = job
        self._channel = channel
        self._reports: list[pytest.TestReport] = []
        self._forks = 0  # The channel's count, as the test began.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._reports = []
        gpu.hold_cuda()
        self._channel.begin(item.nodeid, self._limit(item))
        started = self._channel.now()
        try:
            outcome = yield
        except BaseException as error:
            # `pytest.exit`, KeyboardInterrupt or an error inside pytest, which would end every worker.
            self._channel.write(traceback.format_exc())
            self._conclude(item, started, stopped_by=error)
            raise
        self._conclude(item, started)
        return outcome

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        self._forks = self._channel.forks  # pytest-forked begins a test in a child.
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if self._channel.forks > self._forks:
            # The test forked, and its child has come back into pytest, where it would run the other tests.
            self._channel.exit(1 if call.excinfo else 0)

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
        """Scripts and ranks enforce the timeout themselves, and get the time to do so."""
        limit = time_limit(item, self._job.timeout)
        if any(mark.kwargs.get("ranks") for mark in item.iter_markers("requires")):
            return 2 * self._job.startup_timeout + limit + 2 * DUMP_SECONDS
        return limit + 2 * DUMP_SECONDS if isinstance(item, ScriptItem) else limit

    def _conclude(self, item: pytest.Item, started: float, stopped_by: BaseException | None = None) -> None:
        try:
            self._send_result(item, started, stopped_by)
        except Exception:
            # The test has broken something that we need. As a crash it is named, and the others still run.
            self._channel.write(traceback.format_exc())
            self._channel.exit(1)

    def _send_result(self, item: pytest.Item, started: float, stopped_by: BaseException | None) -> None:
        aftermath = take_aftermath()
        child = item.stash.get(CHILD_OUTCOME, None) or ChildOutcome(State.PASSED, aftermath)
        result = self._result(item, round(self._channel.now() - started, 3), child)
        if stopped_by:
            result = _worsened(result, State.CRASHED, f"the test stopped pytest with {stopped_by!r}")
        if findings := self._sanitizer_findings():
            result = _worsened(result, State.FAILED, f"{self._job.sanitize}: {findings}")
        if result.state.is_bad:
            result = replace(result, output=child.output or self._channel.output())
        for report in self._reports:
            if report.failed:
                self._channel.write(f"{report.longreprtext}\n{report.caplog}")
        # After a capture that failed, torch stays on its side stream and its random numbers are unusable.
        spoils_timing = self._job.bench and self._job.solo and result.state.is_bad
        self._channel.end(result, retire=bool(aftermath.gpu_fault or findings or stopped_by or spoils_timing))

    def _result(self, item: pytest.Item, seconds: float, child: ChildOutcome) -> Result:
        aftermath = child.aftermath
        reports = sorted(self._reports, key=lambda report: state_of(report).rank)
        state = state_of(reports[0]) if reports else State.MISSING
        if state is State.PASSED and not any(report.when == "call" for report in reports):
            state = State.MISSING  # Only its fixtures ran, as under --setup-only.
        state = state.or_worse(child.state)
        reports = [report for report in reports if not report.passed or report.longrepr]
        remarks = {name: value for report in self._reports for name, value in vars(report).items()}
        out_of_memory = aftermath.out_of_memory or OUT_OF_MEMORY in remarks
        result = Result(
            item.nodeid,
            state,
            seconds,
            message=clip("\n\n".join(filter(None, map(message_of, reports)))),
            undeclared_skip=state is State.SKIPPED and DECLARED_SKIP not in remarks,
            out_of_memory=out_of_memory and not state.is_pass,
            teardown_failed=any(report.failed and report.when == "teardown" for report in reports),
            peak_gpu_bytes=aftermath.peak_gpu_bytes,
            tolerance_used=aftermath.tolerance_used,
            kernels=tuple(item.stash.get(COMPILED, [])),
            measured=tuple(item.stash.get(MEASURED, [])),
        )
        if fixture := remarks.get(FAILED_TEARDOWN):
            # Run alone, for whatever reason, the test would hide what the others did to the fixture.
            result = replace(result, teardown_failed=True, shared_teardown_failed=True, out_of_memory=False)
            result = replace(
                result, message=f"in the teardown of the shared fixture {fixture!r}: {result.message}"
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
        while size != (size := self._channel.log_size()):
            self._channel.sleep(_SANITIZER_LAG)
        return sanitizer.findings(self._channel.last_words())


def _worsened(result: Result, state: State, reason: str) -> Result:
    return replace(
        result,
        state=result.state.or_worse(state),
        message=clip(f"{reason}\n\n{result.message}".strip()),
        undeclared_skip=False,
    )
