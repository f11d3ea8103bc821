"""Keep each mutant's outcome as it comes, so that a run can be resumed and its shards joined."""

from pathlib import Path

from kernlane.contract import layout
from kernlane.model.conditions import fingerprint
from kernlane.mutation.mutant import Outcome
from kernlane.selection.record import Record
from kernlane.util.errors import UsageError
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import is_ours
from kernlane.util.typed_data import parse, plain


class Outcomes:
    """Each shard has a journal, whose header says which source, software and tests it is true of.

    `known` has what this run may take as settled: with `resume`, the outcomes of all journals in the folder.
    """

    def __init__(self, folder: Path, shard: int | None, baseline: Record, *, resume: bool) -> None:
        files = {name: d for name, d in baseline.files.items() if name in baseline.loaded}
        self._key = fingerprint(
            files | baseline.software | {test: e.state for test, e in baseline.tests.items()}
        )
        self._folder = folder
        self._journal = Journal(folder / layout.OUTCOMES.name(shard or layout.ALL))
        self.known = self.stored() if resume else {}
        if not (resume and is_ours(self._journal.path)):
            self._journal.start(run=self._key)
        elif self._read(self._journal.path) is None:
            raise UsageError(f"the run in {folder} had other source, tests or software; leave out --resume")

    def add(self, mutant: str, outcome: Outcome) -> None:
        self._journal.append({"mutant": mutant} | plain(outcome))
        self.known[mutant] = outcome

    def stored(self) -> dict[str, Outcome]:
        """Of every shard in the folder that ran on the same source."""
        paths = filter(is_ours, sorted(self._folder.glob(layout.OUTCOMES.glob)))
        return {mutant: outcome for path in paths for mutant, outcome in (self._read(path) or {}).items()}

    def _read(self, path: Path) -> dict[str, Outcome] | None:
        header, *records = Journal(path).read_new() or [{}]
        if header.get("run") != self._key:
            return None
        return {str(record.get("mutant")): parse(Outcome, record, str(path)) for record in records}
