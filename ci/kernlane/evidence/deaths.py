"""The result of a test that began and never ended, made up from what its process left."""

import re
from pathlib import Path

from kernlane.contract import sanitizer
from kernlane.contract.layout import MAIN, log_path
from kernlane.contract.messages import Began, Building, Ended
from kernlane.model.results import Result, State
from kernlane.util.text import clip, describe_exit, excerpt, tail

# What faulthandler prints when a worker's timer fires.
_TIMER_DUMP = re.compile(r"Timeout \([\d:.]+\)!\n(.*)", re.DOTALL)


def may_be_orphaned(event: Ended) -> bool:
    """A worker takes its controller's death for a crash of the test. So such a crash must be confirmed."""
    crashed = event.result is not None and event.result.state is State.CRASHED
    return crashed and event.retiring and event.worker != MAIN


def result_of_death(
    folder: Path,
    began: Began,
    building: Building | None,
    code: int | None,
    *,
    seconds: float = 0.0,
    sanitize: str | None = None,
) -> Result:
    """The worker died with this exit code, or without one, is about to be killed."""
    log = log_path(folder, began.worker)
    last_words = tail(log, began.log_offset)
    if code is None:
        state, message = State.TIMEOUT, f"still running after {began.limit:g} s, and killed from outside"
    elif stack := _TIMER_DUMP.search(last_words):
        state, message = State.TIMEOUT, f"still running after {began.limit:g} s\n\n{stack[1]}"
    else:
        state, message = State.CRASHED, f"the test process {describe_exit(code)}"
    # A finding destroys the CUDA context, and torch then often aborts before the test can end.
    if sanitize and (findings := sanitizer.findings(last_words)):
        message = f"{sanitize}: {findings}\n\n{message}"
    torn_down = building.fixture if building and building.teardown else ""
    if torn_down:
        message = f"in the teardown of the shared fixture {torn_down!r}: {message}"
    return Result(
        began.id,
        state,
        began.limit if state is State.TIMEOUT else seconds,
        clip(message),
        excerpt(log, began.log_offset),
        teardown_failed=bool(torn_down),
        shared_teardown_failed=bool(torn_down),
    )
