"""In an xdist worker: bring out the two faults that its controller would not notice."""

import os
import traceback
from collections.abc import Generator
from typing import Any

import pytest

from kernlane.model.results import TEST_PROCESS, Result, State
from kernlane.testing import internals
from kernlane.testing.channel import Channel
from kernlane.util.text import clip

# In what the controller tells a worker: whether some plugin there follows each phase of each test.
ALL_REPORTS = "kernlane_all_reports"

_FINISHED = pytest.StashKey["Worker"]()


class Worker:
    """A pytest plugin that blames its own process for a bad exit code, or for an error in its clean-up.

    When the session ends, it notes which exit codes the tests explain, and leaves itself for `watch_exit`.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._clean_exits = {pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED}

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """A death shows as the end of the worker's pipe, so no forked child may keep that open."""
        _close_in_forks(internals.worker_pipe(session.config))
        if not session.config.workerinput[ALL_REPORTS]:  # type: ignore[attr-defined]
            internals.filter_worker_events(session.config, _is_needed)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        outcome = yield
        # Only from here on is the controller not listening. If it has died, xdist raises above.
        session.config.stash[_FINISHED] = self
        if session.testsfailed:
            self._clean_exits.add(pytest.ExitCode.TESTS_FAILED)
        return outcome

    def check_exit_code(self, code: int) -> None:
        if code not in self._clean_exits:
            self.blame(f"ended with pytest's exit code {int(code)}, which no failed test explains")

    def blame(self, what: str) -> None:
        self._channel.end(Result(TEST_PROCESS, State.ERROR, message=clip(f"the test process {what}")))


def watch_exit(config: pytest.Config) -> Generator[None, int, int]:
    """Wraps the whole of pytest. xdist drops a worker's exit code, and any error in its clean-up."""
    try:
        code = yield
    except Exception as error:
        if worker := config.stash.get(_FINISHED, None):
            worker.blame(f"raised {type(error).__name__} after its tests\n\n{traceback.format_exc()}")
        raise
    if worker := config.stash.get(_FINISHED, None):
        worker.check_exit_code(code)
    return code


def _is_needed(event: str, content: dict[str, Any]) -> bool:
    """Carrying the others to the controller is half of what a quick test costs."""
    if event == "testreport":
        return bool(content["data"]["outcome"] != "passed")
    return event not in ("logstart", "logfinish")


def _close_in_forks(handle: int) -> None:
    # Replaced and not closed, because the child's file object still holds the number.
    null = os.open(os.devnull, os.O_WRONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(null, handle, inheritable=False))
