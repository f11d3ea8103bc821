"""In xdist's controller: tell the host how each worker's process ended."""

import contextlib
import subprocess
from typing import Any

import pytest

from kernlane.contract.messages import Exited, Finished, Job
from kernlane.testing import internals
from kernlane.testing.channel import Channel
from kernlane.testing.worker import ALL_REPORTS

_MIN_EXIT_SECONDS = 5


class Controller:
    """A pytest plugin that reports a dead worker at once, and the others when the session has ended.

    Until then it keeps the workers that finished their tests, since they may yet crash or hang as they exit.
    """

    def __init__(self, job: Job, channel: Channel) -> None:
        self._channel = channel
        self._cases = (job.cases or ()) if job.workers > 1 else ()  # One worker keeps the order given.
        self._exit_seconds = max(job.timeout, _MIN_EXIT_SECONDS)
        self._finished: list[Any] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> object:
        from kernlane.testing.group_scheduling import GroupScheduling  # Plain pytest may have no xdist.

        return GroupScheduling(config, log, self._cases) if any(case.group for case in self._cases) else None

    def pytest_configure_node(self, node: Any) -> None:
        hook = node.config.hook
        calls = (hook.pytest_runtest_logstart, hook.pytest_runtest_logreport, hook.pytest_runtest_logfinish)
        modules = {listener.function.__module__ for call in calls for listener in call.get_hookimpls()}
        others_listen = any(not module.startswith(("_pytest.", "xdist.")) for module in modules)
        option = node.config.getoption
        lists_passes = option("durations") is not None or bool(set("pPA") & set(option("reportchars", "")))
        node.workerinput[ALL_REPORTS] = others_listen or lists_passes

    def pytest_testnodeready(self, node: Any) -> None:
        # xdist kills a worker that takes ten seconds to exit, which an honest one on a busy GPU can.
        internals.set_exit_timeout(node, self._exit_seconds)

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is None:
            self._finished.append(node)
        elif node not in self._finished:
            self._report(node, finished=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Any:
        outcome = yield
        for node in self._finished:
            self._report(node, finished=True)
        limit = session.config.getoption("maxfail")
        self._channel.send(Finished(bool(limit and session.testsfailed >= limit), limit or 0))
        return outcome

    def _report(self, node: Any, *, finished: bool) -> None:
        process = internals.worker_process(node)  # xdist itself ignores its exit code.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_MIN_EXIT_SECONDS)
        process.kill()
        self._channel.send(Exited(node.gateway.id, process.wait(), finished))
