"""A running shard's results: appended to its journal at once, and copied to its JUnit file soon after."""

import threading
from collections.abc import Callable

from kernlane.evidence.junit import write_junit
from kernlane.evidence.runfolder import ShardFolder
from kernlane.model.manifest import Manifest
from kernlane.model.plan import Plan
from kernlane.model.results import Result, State
from kernlane.run.policy import Policy
from kernlane.util.typed_data import plain


class Ledger:
    """The latest result of each test in one shard.

    It starts from the shard's journal, with every other test missing. Lanes call `record` from their
    threads, which reaches the disk at once. The main thread calls `save` now and then, which rewrites
    the JUnit file if anything has been recorded since the last time.
    """

    def __init__(
        self, folder: ShardFolder, manifest: Manifest, plan: Plan, announce: Callable[[Result], None]
    ) -> None:
        self.folder = folder
        self.cases = plan.shards[manifest.shard - 1]
        self.manifest = manifest
        self._announce = announce
        self._journal = folder.journal()
        self._lock = threading.Lock()
        unreported = {
            test: Result(test, State.MISSING, message="the run ended before this test reported")
            for test in plan.ids(manifest.shard)
        }
        self.results = unreported | folder.read_journal(manifest.run)
        self._unsaved = True

    def record(self, result: Result) -> None:
        with self._lock:
            self._journal.append(plain(result))
            self.results[result.id] = result
            self._unsaved = True
            self._announce(result)

    def recover(self, policy: Policy) -> None:
        """Record the results that had finished, unread, when the host was killed."""
        for result in self.folder.unfinished.unread_results(self.manifest):
            if result.id in self.results and self.results[result.id].state is State.MISSING:
                self.record(policy.judge(result))

    def reopen(self) -> None:
        """Forget the good results, so that their tests run again."""
        for case in self.cases:
            if not self.results[case.id].state.is_bad:
                self.record(Result(case.id, State.MISSING, message="its process was not seen to exit"))

    def save(self) -> None:
        with self._lock:
            unsaved, self._unsaved = self._unsaved, False
            results = list(self.results.values())
        if unsaved:
            suite = f"{self.manifest.column} {self.folder.path.name}"
            write_junit(self.folder.junit, {suite: results}, self.manifest.run)
