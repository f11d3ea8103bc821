"""Run a lane's shards until every test has a result, starting pytest as often as that takes.

Shards on one lane share its workers, so they pay for one start and wait for one last test.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.allotment import Lane
from kernlane.contract.processes import Batch, queues
from kernlane.model.plan import Case
from kernlane.model.results import Result, State, file_of
from kernlane.run.launcher import Launcher
from kernlane.run.policy import Policy, as_flaky, noted
from kernlane.run.shard_results import Ledger
from kernlane.util.stamped_files import start_log


class LaneRun:
    """Gets a result for each test of a lane, which is a set of GPUs with the shards that run on it.

    `run` is called once, in a thread of its own. It marks the shards unfinished, and works in rounds:

    1. Start pytest on the tests with no result, and again after a crash, for as long as that helps.
    2. Run alone each test that ran out of memory.
    3. Retry each bad test alone, as often as `retries` allows.

    Another round follows if a retry has cleared the way for tests that were held back. At the end the marks
    are removed, unless the run was cut short, and each test that is still missing is given the reason.
    The results themselves live in the shards' ledgers, so a resumed run starts from what they hold.
    """

    def __init__(
        self, launcher: Launcher, lane: Lane, ledgers: Sequence[Ledger], policy: Policy, retries: int
    ) -> None:
        self._launcher = launcher
        self._lane = lane
        self._policy = policy
        self._retries = retries
        # The first shard keeps the logs, and the faults that belong to no test.
        self._first = ledgers[0]
        self._ledgers = {case.id: ledger for ledger in ledgers for case in ledger.cases}
        self._cases = [case for ledger in ledgers for case in ledger.cases]
        self._unfinished = [ledger.folder.unfinished for ledger in ledgers]

        # What is carried from one attempt to the next.
        self._attempt_numbers = itertools.count(1)
        self._out_of_memory: dict[str, Result] = {}  # First results, held back until the test has run alone.
        self._halt_reason: str | None = None  # Once it is set, no attempt starts.
        self._blocked: dict[str, tuple[str, str]] = {}  # `Attempt.blocked`, of all attempts so far.
        self._maxfail = 0  # The limit, while the run is stopped at it.

    def run(self) -> None:
        start_log(self._first.folder.path / layout.MEMORY_LOCK)
        if todo := self._unreported(self._cases):
            # A process can still crash or hang after its last result, so results alone do not end a shard.
            for marker in self._unfinished:
                marker.start(self._first.folder.path, self._first.manifest.run)
            self._run_rounds(todo)
        if not (self._halt_reason or self._launcher.cancelled.is_set()):
            for marker in self._unfinished:
                marker.remove()
        self._explain_missing()

    def _run_rounds(self, todo: Sequence[Case]) -> None:
        """Go on where the fault that stopped some tests turns out to be flaky, or a known failure."""
        while todo:
            self._maxfail = 0
            self._run_round(todo)
            bad = sum(self._result(case.id).state.is_bad for case in self._cases)
            remaining = self._unreported(self._cases)
            if 0 < self._maxfail <= bad or remaining == todo:
                return
            todo = remaining

    def _run_round(self, todo: Sequence[Case]) -> None:
        self._run_side_by_side(todo, self._lane.workers)
        for case in todo:
            if case.id in self._out_of_memory:
                self._attempt([case], 1, self._record_alone)
        for _, case in itertools.product(range(self._retries), todo):
            result = self._result(case.id)
            # A teardown may fail for what other tests did to a shared fixture, which a retry leaves out.
            if result.state.is_bad and not (result.undeclared_skip or result.teardown_failed):
                self._attempt([case], 1, self._record_retry)

    def _run_side_by_side(self, cases: Sequence[Case], workers: int) -> None:
        job = self._launcher.job
        if not job.solo:
            return self._run_until_reported(cases, workers)

        def run_queue(batches: Sequence[Batch]) -> None:
            for batch in batches:
                self._run_until_reported(batch, 1)

        # xdist cannot give a file or a test a new process, or each process a sanitizer of its own.
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(run_queue, queues(job, cases, workers)))

    def _run_until_reported(self, cases: Sequence[Case], workers: int) -> None:
        while cases and not self._maxfail:
            self._attempt(cases, min(workers, len(cases)), self._record_first)
            remaining = self._unreported(cases)
            if len(remaining) == len(cases):
                return  # Another start would fare no better.
            cases = remaining

    def _attempt(self, cases: Sequence[Case], workers: int, record: Callable[[Result], None]) -> None:
        if self._halt_reason or self._launcher.cancelled.is_set():
            return
        asked, keeper = {case.id for case in cases}, self._first.folder.path.name

        def report(result: Result) -> None:
            located = replace(result, log=f"../{keeper}/{result.log}")
            (record if result.id in asked else self._record_fault)(located)

        folder = self._new_attempt_folder()
        with contextlib.ExitStack() as listed:
            for marker in self._unfinished:
                listed.enter_context(marker.attempting(folder))
            attempt = self._launcher.run(folder, cases, self._lane, workers, report)
        self._halt_reason = self._halt_reason or attempt.halt_reason
        self._maxfail = self._maxfail or attempt.maxfail
        self._blocked |= attempt.blocked

    def _new_attempt_folder(self) -> Path:
        while (folder := self._first.folder.path / layout.ATTEMPT.name(next(self._attempt_numbers))).exists():
            pass  # From before a resume.
        return folder

    def _unreported(self, cases: Sequence[Case]) -> list[Case]:
        return [
            case
            for case in cases
            if self._result(case.id).state is State.MISSING
            and case.id not in self._out_of_memory
            and not self._obstacle(case.id)
            and not ("::" in case.id and file_of(case.id) in self._first.results)  # Its file is broken.
        ]

    def _obstacle(self, test_id: str) -> str | None:
        fixture, blamed = self._blocked.get(test_id, ("", ""))
        if blamed and self._result(blamed).state.is_bad:
            return f"its fixture {fixture!r} crashed or hung in {blamed}"
        return None

    def _result(self, test_id: str) -> Result:
        return self._ledgers[test_id].results[test_id]

    def _record(self, result: Result) -> None:
        self._ledgers[result.id].record(result)

    def _record_first(self, result: Result) -> None:
        if result.out_of_memory:
            self._out_of_memory[result.id] = result  # Another worker may be to blame.
        elif self._result(result.id).state is State.MISSING:
            self._record(self._policy.judge(result))

    def _record_alone(self, result: Result) -> None:
        self._record(self._policy.judge(noted(result, "ran out of memory, and was run again alone")))

    def _record_retry(self, result: Result) -> None:
        if result.state.is_pass:
            self._record(as_flaky(self._result(result.id)))

    def _record_fault(self, result: Result) -> None:
        """A fault of a file or a process. Every worker may meet it, and it is reported once."""
        if result.state.is_bad and result.id not in self._first.results:
            self._first.record(result)

    def _explain_missing(self) -> None:
        reason = "the run was cancelled" if self._launcher.cancelled.is_set() else self._halt_reason
        reason = reason or ("pytest stopped at --maxfail" if self._maxfail else None)
        logs = self._first.folder.path.name
        reason = reason or f"pytest never ran it; check that its id is stable, and see the logs in {logs}"
        for case in self._cases:
            if self._result(case.id).state is State.MISSING:
                first = self._out_of_memory.get(case.id, Result(case.id, State.MISSING))
                note = f"no result: {self._obstacle(case.id) or reason}"
                self._record(noted(replace(first, state=State.MISSING), note))
