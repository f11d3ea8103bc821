"""Read pytest's reports."""

import pytest

from kernlane.model.results import State
from kernlane.util.text import clip

Report = pytest.TestReport | pytest.CollectReport
# On a report that brings its own.
MESSAGE = "kernlane_message"


def state_of(report: Report) -> State:
    if report.failed:
        return State.ERROR if report.when in ("collect", "setup", "teardown") else State.FAILED
    if report.skipped:
        return State.XFAILED if hasattr(report, "wasxfail") else State.SKIPPED
    return State.PASSED if report.passed else State.FLAKY  # pytest-rerunfailures reports "rerun".


def message_of(report: Report) -> str:
    """A line that says what happened, and after it the traceback, if there is one."""
    if message := getattr(report, MESSAGE, None):
        return clip(message)
    if report.skipped and hasattr(report, "wasxfail"):
        return clip(report.wasxfail)
    if isinstance(report.longrepr, tuple):
        return clip(report.longrepr[2].removeprefix("Skipped: "))
    traceback = report.longreprtext
    if crash := getattr(report.longrepr, "reprcrash", None):
        headline = crash.message.removeprefix("Failed: ")
    else:
        errors = [line[1:].strip() for line in traceback.splitlines() if line.startswith("E ")]
        headline = errors[-1] if errors else traceback
    headline = headline.partition("\n")[0][:1000]
    return clip(traceback if traceback.startswith(headline) else f"{headline}\n\n{traceback}")
