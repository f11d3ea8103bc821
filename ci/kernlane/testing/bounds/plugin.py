"""Fail a test during which the check found something, even if the error was caught or expected."""

import os
from collections.abc import Generator

import pytest

from kernlane.testing.bounds import check_bounds
from kernlane.testing.bounds.findings import BoundsError, racy_arguments, take_findings
from kernlane.testing.outcome import MESSAGE

ALLOW_RACES = "allow_races(*names): under --sanitize bounds, let programs race on these kernel arguments"


class BoundsCheck:
    def __init__(self) -> None:
        check_bounds()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        # Only now, since a conftest.py or a test's file may set it.
        if os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on", "y", "yes"):
            pytest.fail("the bounds check sees only the interpreter; set TRITON_INTERPRET=1", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        racy_arguments.update(name for mark in item.iter_markers("allow_races") for name in mark.args)
        try:
            return (yield)
        finally:
            racy_arguments.clear()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if findings := take_findings():
            message = "\n\n".join([*findings, report.longreprtext if report.failed else ""]).strip()
            if not (report.failed and call.excinfo and call.excinfo.errisinstance(BoundsError)):
                report.longrepr = message
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
            setattr(report, MESSAGE, message)
        return report
