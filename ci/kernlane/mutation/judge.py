"""Try one mutant. A failure counts as a catch only if the same tests pass without the mutant."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from kernlane.contract.messages import Job
from kernlane.contract.mutants import Ending, Patch, Trial
from kernlane.model.results import file_of
from kernlane.mutation.mutant import Fate, Mutant, Outcome
from kernlane.mutation.suspects import Suspects
from kernlane.mutation.worker import Report, Worker

# A test has hung once it has used this many times its seconds in the baseline, and some more for first use.
_PATIENCE = 5
_SECONDS_TO_IMPORT, _SECONDS_TO_COMPILE = 15, 120


class Judge:
    """Shared by all workers' threads, each of which brings its own worker."""

    def __init__(self, suspects: Suspects, job: Job) -> None:
        self._suspects = suspects
        self._job = job
        self._controls: dict[tuple[str, ...], Report] = {}  # How each series of tests fares with no mutant.

    def judge(self, mutant: Mutant, worker: Worker) -> Outcome:
        started = time.monotonic()
        return replace(self._outcome(mutant, worker), seconds=round(time.monotonic() - started, 2))

    def _outcome(self, mutant: Mutant, worker: Worker) -> Outcome:
        waiting, passed, was_seen = self._suspects.in_order(mutant), 0, False
        while waiting:
            report = self._run(worker, tests := self._next_batch(waiting), mutant.patch)
            tests, waiting = tests[: report.tests_run], waiting[report.tests_run :]
            if report.ending in (Ending.PASSED, Ending.PATCH_UNUSED):
                passed, was_seen = passed + len(tests), was_seen or report.ending is Ending.PASSED
            elif (control := self._control(worker, tests, mutant.patch)).ending is not Ending.PASSED:
                self._suspects.distrusted[tests[-1]] = control.message
                waiting = [*tests[:-1], *waiting]
            elif report.ending is Ending.DOES_NOT_COMPILE:
                return Outcome(Fate.NOT_COMPILED, report.message)
            else:
                self._suspects.note_catch(mutant, tests[-1])
                return Outcome(Fate.CAUGHT, report.message, tests[-1], passed + len(tests))
        if was_seen:
            return Outcome(Fate.SURVIVED, tests_run=passed)
        return Outcome(Fate.UNREACHED, "no test that can be used reaches this line")

    def _control(self, worker: Worker, tests: Sequence[str], patch: Patch) -> Report:
        """Run the failed test with no mutant: alone, unless it only fails after the others."""
        if len(tests) > 1 and self._run(worker, tests[-1:], patch).ending is not Ending.PASSED:
            tests = tests[-1:]
        if (key := tuple(tests)) not in self._controls:
            self._controls[key] = self._run(worker, tests, None)
        return self._controls[key]

    def _next_batch(self, waiting: Sequence[str]) -> list[str]:
        """The tests that may share a process."""
        if self._job.isolate == "none":
            return list(waiting)
        alike = itertools.takewhile(lambda test: file_of(test) == file_of(waiting[0]), waiting)
        return list(alike if self._job.isolate == "file" else waiting[:1])

    def _run(self, worker: Worker, tests: Sequence[str], patch: Patch | None) -> Report:
        margin = _SECONDS_TO_COMPILE if self._job.gpus else _SECONDS_TO_IMPORT
        limits = (_PATIENCE * self._suspects.seconds[test] + margin for test in tests)
        return worker.run(Trial(tuple(tests), tuple(limits), patch))
