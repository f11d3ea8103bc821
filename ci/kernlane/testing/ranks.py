"""`requires(ranks=N)`: run a test in N processes under torch.distributed, and report it as one."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from kernlane.contract.messages import Job
from kernlane.model.hardware import Gpu
from kernlane.model.results import State
from kernlane.testing import internals
from kernlane.testing.after_test import Aftermath
from kernlane.testing.children import CHILD_OUTCOME, ChildOutcome
from kernlane.testing.outcome import MESSAGE, message_of, state_of
from kernlane.testing.rank import Order
from kernlane.testing.rank_team import Fault, Team
from kernlane.testing.requires import needs_of, time_limit
from kernlane.testing.values import Values
from kernlane.util.errors import UsageError
from kernlane.util.text import EXCERPT_LIMIT, clip, tail


class Ranks:
    """A pytest plugin that starts a pytest for each rank, in place of running the test and its fixtures."""

    def __init__(self, find_gpus: Callable[[], Sequence[Gpu]], values: Values, job: Job | None) -> None:
        self._find_gpus = find_gpus
        self._values = values
        self._job = job

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not (size := self._size(item)):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        # Earlier tests' fixtures may mock what starts a process, or hold memory that the ranks need.
        self._tear_down(item, keep_session=True)
        with tempfile.TemporaryDirectory(prefix="kernlane-ranks-") as folder:
            item.ihook.pytest_runtest_logreport(report=self._run(item, Team(item.config, Path(folder), size)))
        if nextitem is None:
            self._tear_down(item, keep_session=False)
        item.ihook.pytest_runtest_logreport(report=_report(item, "teardown"))
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _size(self, item: pytest.Item) -> int:
        """0 for a test that runs in the usual way, which is also how it is skipped or found to be wrong."""
        try:
            needs = needs_of(item, strict=self._job is not None)
        except UsageError:
            return 0
        size = next((need.ranks for need in needs if need.ranks), 0)
        if not size or item.get_closest_marker("skip"):
            return 0
        return 0 if any(need.unmet(self._find_gpus()) for need in needs) else size

    def _tear_down(self, item: pytest.Item, *, keep_session: bool) -> None:
        call = pytest.CallInfo.from_call(lambda: internals.tear_down(item.session, keep_session), "teardown")
        if call.excinfo:
            item.ihook.pytest_runtest_logreport(
                report=item.ihook.pytest_runtest_makereport(item=item, call=call)
            )

    def _run(self, item: pytest.Item, team: Team) -> pytest.TestReport:
        order = Order(
            item.nodeid, str(item.path), self._values.digests(item), "nccl" if self._find_gpus() else "gloo"
        )
        started = time.monotonic()
        if self._job:
            fault = team.run(order, self._job.startup_timeout, time_limit(item, self._job.timeout))
        else:
            fault = team.run(order, math.inf, time_limit(item, 0) or math.inf)
        report = _verdict(item, team, fault)
        report.duration = time.monotonic() - started

        outputs = [f"--- rank {rank} ---\n{tail(log).strip()}" for rank, log in enumerate(team.logs)]
        if item.config.getoption("capture") == "no":
            print(*outputs, sep="\n")
        else:
            report.sections.append(("Captured stdout call", "\n".join(outputs)))
        excerpts = "\n".join(clip(output, EXCERPT_LIMIT // len(outputs)) for output in outputs)
        state = fault.state if fault else State.PASSED
        item.stash[CHILD_OUTCOME] = ChildOutcome(state, _joined(team.aftermaths), excerpts)
        return report


def _verdict(item: pytest.Item, team: Team, fault: Fault | None) -> pytest.TestReport:
    """The fault, or else the report of the rank that failed first, or else the worst report."""
    if fault or not team.reports:
        return _report(item, "call", fault.message if fault else "no rank ran the test")
    rank, report = min(team.reports, key=lambda pair: 0 if pair[1].failed else state_of(pair[1]).rank)
    if report.failed:
        report.longrepr = f"rank {rank}: {message_of(report)}"
        setattr(report, MESSAGE, report.longrepr)
    elif isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)  # The place and reason of a skip, as JSON left them.
    return report


def _report(item: pytest.Item, when: str, failure: str | None = None) -> pytest.TestReport:
    outcome = "failed" if failure else "passed"
    return pytest.TestReport(item.nodeid, item.location, {}, outcome, failure, when)  # type: ignore[arg-type]


def _joined(aftermaths: dict[int, Aftermath]) -> Aftermath:
    faults = (f"rank {rank}: {each.gpu_fault}" for rank, each in aftermaths.items() if each.gpu_fault)
    peaks = [each.peak_gpu_bytes for each in aftermaths.values() if each.peak_gpu_bytes is not None]
    shares = [each.tolerance_used for each in aftermaths.values() if each.tolerance_used is not None]
    return Aftermath(next(faults, None), False, max(peaks, default=None), max(shares, default=None))
