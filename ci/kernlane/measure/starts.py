"""Run cases outside a plan, where the results are only figures to compare."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.allotment import Lane
from kernlane.contract.processes import queues
from kernlane.model.plan import Case
from kernlane.model.results import Result, State
from kernlane.run.launcher import Launcher


def run_cases(launcher: Launcher, cases: Sequence[Case], lane: Lane, folder: Path) -> dict[str, Result]:
    """A result for each case, and for each fault outside them. After a crash, pytest is started again."""
    results: dict[str, Result] = {}
    attempts = (folder / layout.ATTEMPT.name(number) for number in itertools.count(1))

    def keep(result: Result) -> None:
        results[result.id] = replace(result, log=str(folder / result.log))

    for batch in itertools.chain(*queues(launcher.job, cases, 1)):
        while batch and not launcher.cancelled.is_set():
            attempt = next(attempt for attempt in attempts if not attempt.exists())
            launcher.run(attempt, batch, lane, min(lane.workers, len(batch)), keep)
            left = [case for case in batch if case.id not in results]
            batch = left if len(left) < len(batch) else []
    why = (
        "the run was cancelled" if launcher.cancelled.is_set() else f"it never ran; see the logs in {folder}"
    )
    return {case.id: Result(case.id, State.MISSING, message=why) for case in cases} | results
