"""What `--resume` takes over from the run that was stopped."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from kernlane.contract import layout
from kernlane.evidence.runfolder import RunFolder
from kernlane.model.manifest import Unplanned
from kernlane.model.results import State
from kernlane.run.policy import Policy
from kernlane.run.shard_results import Ledger
from kernlane.util.stamped_files import DamagedFileError, read_record


def has_run_to_resume(folder: RunFolder) -> bool:
    """A run that was stopped before it had a plan starts again. The shards there are an older run's."""
    markers = [folder.unplanned, RunFolder(folder.path, None).unplanned]
    for marker in markers if folder.only else folder.path.glob(layout.UNPLANNED.glob):
        with contextlib.suppress(DamagedFileError):
            if read_record(marker, Unplanned).afresh:
                return False
    return bool(folder.existing_shards())


def take_over(ledgers: Sequence[Ledger], policy: Policy) -> None:
    """Keep what had finished. If only pytest's exit is missing, any test of its lane may be the cause."""
    lanes = defaultdict(list)
    for ledger in ledgers:
        if ledger.folder.unfinished.exists():
            ledger.recover(policy)
            lanes[ledger.folder.unfinished.keeper()].append(ledger)
    for lane in lanes.values():
        if all(result.state is not State.MISSING for ledger in lane for result in ledger.results.values()):
            for ledger in lane:
                ledger.reopen()
