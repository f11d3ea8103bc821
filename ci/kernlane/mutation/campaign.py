"""One run of `kernlane mutate`: the baseline, then the mutants on warm workers, then the report."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kernlane.build.project import built
from kernlane.config.request import Kind, Request
from kernlane.contract import layout
from kernlane.contract.allotment import divide_machine
from kernlane.engines.choose import open_engine
from kernlane.model.matrix import Verdict
from kernlane.model.plan import Case
from kernlane.mutation.accepted import read_accepted
from kernlane.mutation.findings import Findings
from kernlane.mutation.judge import Judge
from kernlane.mutation.mutant import Fate, Mutant, Outcome
from kernlane.mutation.outcomes import Outcomes
from kernlane.mutation.report import write_findings
from kernlane.mutation.scope import Scope
from kernlane.mutation.suspects import Suspects
from kernlane.mutation.terminal import MutantProgress
from kernlane.mutation.worker import Worker
from kernlane.preflight import preflight
from kernlane.preflight.gpu_locks import claim
from kernlane.report.summary import summarise
from kernlane.report.terminal import print_summary
from kernlane.run.probe import set_up
from kernlane.run.run import run
from kernlane.selection.record import Record, read_run
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import locked
from kernlane.util.text import say

_PLUGIN = "kernlane.testing.mutants.trials"
_KILLED = "the run was killed, or is still going"
_NEEDS_CARD = Outcome(Fate.UNREACHED, "only a card can show this fault")


def mutate(scope: Scope, cancelled: threading.Event) -> Findings:
    """Leave a report that is never an older run's, however this ends."""
    with locked(scope.out, shared=bool(scope.options.shard)):
        write_findings(Findings(scope, problem=_KILLED))
        try:
            findings = Campaign(scope, cancelled).run()
        except UsageError as error:
            write_findings(Findings(scope, problem=str(error)))
            raise
        write_findings(findings)
        return findings


class Campaign:
    """`run` is called once, and gives what it has found, even if it had to stop half way.

    Mutants are taken in the seed's order until enough are counted, so one that does not compile gives way
    to the next. Those that need no test, as accepted and unreached ones, are settled without a worker.
    """

    def __init__(self, scope: Scope, cancelled: threading.Event) -> None:
        self._scope, self._cancelled = scope, cancelled
        self._accepted = read_accepted(scope.request)
        self._mutants = scope.mutants()
        self._share, self._count = scope.share(self._mutants)
        self._settled: dict[Mutant, Outcome] = {}
        self._notes: list[str] = []

    def run(self) -> Findings:
        problem = ""
        try:
            if self._count:
                self._run()
        except CannotRunError as error:
            problem = str(error)
        notes = (*self._notes, *self._stale_acceptances())
        return Findings(self._scope, self._settled, len(self._mutants), notes, problem)

    def _run(self) -> None:
        request, options = self._scope.request, self._scope.options
        record = _green_baseline(request, self._cancelled)
        suspects = Suspects(record, request.project.root, is_interpreted=request.kind is Kind.CPU)
        outcomes = Outcomes(self._scope.folder, options.shard, record, resume=options.resume)
        try:
            self._try_all(suspects, outcomes, _source_watch(request.project.root, record))
        finally:
            self._notes += [
                f"{test} was left out, since in this order it fails with no mutant: {message}"
                for test, message in suspects.distrusted.items()
            ]
            if options.shard:
                stored = outcomes.stored()
                others = {m: stored[m.id] for m in self._mutants[: self._scope.count] if m.id in stored}
                self._settled = {m: self._excused(m, each) for m, each in others.items()} | self._settled

    def _try_all(self, suspects: Suspects, outcomes: Outcomes, check_source: Callable[[], None]) -> None:
        progress = MutantProgress(self._scope.request.target.name, self._count)

        def settle(mutant: Mutant, outcome: Outcome) -> None:
            if mutant.id not in outcomes.known and outcome.state is not Fate.ACCEPTED:
                check_source()
                outcomes.add(mutant.id, outcome)
            self._settled[mutant] = self._excused(mutant, outcome)
            progress.advance(mutant, self._settled[mutant])

        def work(judge: Judge, worker: Worker, waiting: Iterator[Mutant]) -> None:
            try:
                for mutant in waiting:
                    settle(mutant, judge.judge(mutant, worker))
            except BaseException:
                self._cancelled.set()
                raise

        def next_round() -> list[Mutant]:
            """The mutants that a worker must try."""
            while missing := self._missing():
                for mutant in missing:
                    if outcome := outcomes.known.get(mutant.id) or self._without_trial(mutant, suspects):
                        settle(mutant, outcome)
                if waiting := [mutant for mutant in missing if mutant not in self._settled]:
                    return waiting
            return []

        with progress.showing():
            if not (waiting := next_round()):
                return
            spares = [mutant for mutant in self._share if mutant not in self._settled]
            tests = {test for m in {m.block: m for m in spares}.values() for test in suspects.reaching(m)}
            with self._workers(sorted(tests), len(waiting), suspects) as (judge, workers):
                while waiting:
                    queue = iter(waiting)
                    with ThreadPoolExecutor(len(workers)) as pool:
                        futures = [pool.submit(work, judge, worker, queue) for worker in workers]
                    if errors := list(filter(None, (future.exception() for future in futures))):
                        raise min(errors, key=lambda error: "cancelled" in str(error))
                    waiting = next_round()

    def _missing(self) -> list[Mutant]:
        counted = sum(outcome.state is not Fate.NOT_COMPILED for outcome in self._settled.values())
        return [mutant for mutant in self._share if mutant not in self._settled][: self._count - counted]

    def _without_trial(self, mutant: Mutant, suspects: Suspects) -> Outcome | None:
        if mutant.id in self._accepted and not self._scope.only:
            return Outcome(Fate.ACCEPTED, self._accepted[mutant.id])
        if not suspects.reaching(mutant):
            return Outcome(Fate.UNREACHED, "no test reaches this line")
        return _NEEDS_CARD if self._lacks_card(mutant) and not self._scope.only else None

    def _lacks_card(self, mutant: Mutant) -> bool:
        return mutant.needs_card and self._scope.request.kind is Kind.CPU

    def _excused(self, mutant: Mutant, outcome: Outcome) -> Outcome:
        if outcome.state is Fate.SURVIVED and self._lacks_card(mutant):
            outcome = _NEEDS_CARD
        if outcome.state in (Fate.SURVIVED, Fate.UNREACHED) and mutant.id in self._accepted:
            return replace(outcome, state=Fate.ACCEPTED, reason=self._accepted[mutant.id])
        return outcome

    def _stale_acceptances(self) -> Iterator[str]:
        """Only a run over all the project's code can tell that an id is gone."""
        options, fix = self._scope.options, f"take it out of {layout.ACCEPTED_MUTANTS}"
        if not (options.paths or options.changed_since or self._scope.only):
            for name in sorted(self._accepted.keys() - {mutant.id for mutant in self._mutants}):
                yield f"{name} is accepted, but no longer exists; {fix}"
        for mutant, outcome in self._settled.items():
            if outcome.state is Fate.CAUGHT and mutant.id in self._accepted:
                yield f"{mutant.id} is accepted, but a test catches it; {fix}"

    @contextlib.contextmanager
    def _workers(
        self, tests: Sequence[str], most: int, suspects: Suspects
    ) -> Iterator[tuple[Judge, list[Worker]]]:
        request, cancelled = self._scope.request, self._cancelled
        folder, cases = request.out / layout.SETUP.name(layout.ALL), [Case(test) for test in tests]
        site = preflight(request)
        engine = open_engine(request, site.runtime, cancelled)
        with contextlib.ExitStack() as held:
            build = held.enter_context(built(request, engine, site.machine.gpus, folder, cancelled))
            gpus = held.enter_context(claim(site.machine.gpus, 1, 1, cancelled))
            testbed = set_up(build.request, build.engine, replace(site.machine, gpus=gpus), folder, cancelled)
            (lane,) = divide_machine(testbed.machine, cases, 1, request.options.workers)
            workers = []
            for number in range(min(lane.workers, most)):
                layout.remove_ours(place := folder / layout.MUTANT_WORKER.name(number + 1))
                Journal(place / layout.TRIALS).start()
                process = held.enter_context(testbed.launcher.serving(place, cases, lane.gpus, _PLUGIN))
                workers.append(Worker(place, process, request.world, cancelled))
            yield Judge(suspects, testbed.launcher.job), workers


def _green_baseline(request: Request, cancelled: threading.Event) -> Record:
    say("first, the tests run with no mutant")
    matrix = run(request, cancelled)
    if matrix.verdict is not Verdict.GREEN or not (record := read_run([request.out], request.column)):
        print_summary(summarise(matrix), request.out)
        raise CannotRunError(
            f"with no mutant the suite is {matrix.verdict}, and it must be green; see {request.out}"
        )
    return record


def _source_watch(root: Path, record: Record) -> Callable[[], None]:
    """A mutant is tried on the files as they are then, so an edit could decide its fate."""

    def times() -> dict[str, int]:
        return {name: path.stat().st_mtime_ns for name in record.loaded if (path := root / name).exists()}

    before = times()

    def check() -> None:
        if changed := before.items() - times().items():
            raise CannotRunError(f"{min(changed)[0]} was changed during the run")

    return check
