"""What only a test's own process can see, noted on its reports, which may be sent to another process."""

import re
from collections.abc import Generator

import pytest

from kernlane.testing import internals
from kernlane.testing.gpu import ran_out_of_memory
from kernlane.testing.requires import SKIP_IS_DECLARED

OUT_OF_MEMORY, DECLARED_SKIP = "kernlane_out_of_memory", "kernlane_declared_skip"

_BLAMES_MEMORY = re.compile(r"(?i:out of memory)|\bOOM\b")


class Remarks:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # Look twice: other plugins replace the error, and only then does a unittest case have one.
        lacked_memory = _lacked_memory(call)
        report = yield
        if lacked_memory or _lacked_memory(call):
            setattr(report, OUT_OF_MEMORY, True)
        if SKIP_IS_DECLARED in item.stash:
            setattr(report, DECLARED_SKIP, True)
        return report


def _lacked_memory(call: pytest.CallInfo[None]) -> bool:
    if not call.excinfo:
        return False
    error = call.excinfo.value
    gave_up = call.when == "call" and isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
    if gave_up and _BLAMES_MEMORY.search(str(error)):
        # `@unittest.skip` also skips in the call, but the test never ran, so nothing led up to the error.
        return bool(error.__context__) or not internals.is_skip_by_decorator(error)
    return ran_out_of_memory(error)
