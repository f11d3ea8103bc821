"""What a run folder recorded about one test."""

from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.messages import Began, decode
from kernlane.evidence.runfolder import gather
from kernlane.model.manifest import Manifest
from kernlane.model.plan import Case, Plan
from kernlane.model.results import BUILD, TEST_PROCESS, Result, State
from kernlane.util.errors import UsageError, suggest
from kernlane.util.jsonl import Journal


@dataclass(frozen=True)
class Record:
    run: Path
    manifest: Manifest
    plan: Plan
    result: Result

    def cases(self, *, with_preceding: bool = False) -> list[Case]:
        """What to run, in order. A file that failed or was skipped on import needs only to be collected."""
        planned = {case.id: case for case in self.plan.shards[self.manifest.shard - 1]}
        if self.result.id == TEST_PROCESS:  # It is the fault of no one test.
            return [planned[test] for test in self._worker_history() if test in planned] or [
                *planned.values()
            ]
        if self.result.id not in planned:
            return []
        history = self._worker_history() if with_preceding else [self.result.id]
        if self.result.id not in history:
            raise UsageError(
                f"{self.run} lacks the worker's events; copy it whole, or leave out --with-preceding"
            )
        return [planned[test] for test in history[: history.index(self.result.id) + 1] if test in planned]

    def _worker_history(self) -> list[str]:
        log = self.run / self.result.log
        if not (self.result.log and (events := log.with_name(layout.EVENTS)).is_file()):
            return []
        began = (event for event in decode(Journal(events).read_new()) if isinstance(event, Began))
        return list(dict.fromkeys(event.id for event in began if event.worker == log.stem))


def find_record(run: Path, test: str, column: str | None = None) -> Record:
    """The test's worst result in the folder. Of several columns, that of this name is preferred."""
    run = run.resolve()
    evidence = gather([run], run)
    records = [Record(run, s.manifest, s.plan, result) for s in evidence.shards for result in s.results]
    if not records:
        why = evidence.problems[0] if evidence.problems else f"{run} holds no results"
        raise UsageError(f"{why}; name the folder that `kernlane run` wrote")
    if matches := [record for record in records if record.result.id == test]:
        return min(matches, key=lambda record: (record.manifest.column != column, record.result.state.rank))
    if test == BUILD and (made := next((record for record in records if record.manifest.build), None)):
        return replace(made, result=Result(BUILD, State.PASSED))  # Only a failed build has a result.
    fix = suggest(test, {record.result.id for record in records})
    raise UsageError(
        f"{run} has no test {test!r}; {fix if len(fix) < 300 else 'copy its id from the report'}"
    )
