"""A shard's mark of being unfinished, and the results that a killed host had not yet read."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.layout import log_path, remove_ours
from kernlane.contract.messages import Began, Building, Ended, Exited, decode
from kernlane.evidence.deaths import may_be_orphaned, result_of_death
from kernlane.model.manifest import Manifest
from kernlane.model.results import Result, worst_by_id
from kernlane.util.errors import KernlaneError
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import read_record

_WITHHELD = "the run was killed before it could mask the values of pass_env here; see the log"


@dataclass(frozen=True)
class Unfinished:
    """The file that stands in a shard's folder until its last test process is seen to exit.

    It names the *keeper*, the shard whose folder has the attempts of this one's lane. It also lists each
    attempt as that starts, and again when the host has read its last event.
    """

    path: Path

    def exists(self) -> bool:
        return self.path.exists()

    def start(self, keeper: Path, keepers_run: str) -> None:
        Journal(self.path).start(keeper=keeper.name, run=keepers_run)

    @contextlib.contextmanager
    def attempting(self, folder: Path) -> Iterator[None]:
        Journal(self.path).append({"started": folder.name})
        yield
        Journal(self.path).append({"read": folder.name})

    def remove(self) -> None:
        remove_ours(self.path)

    def keeper(self) -> str:
        """The first release named none."""
        return next((str(record.get("keeper", "")) for record in self._records()), "")

    def unread_results(self, manifest: Manifest) -> list[Result]:
        """Of the whole lane, and not yet judged by the project's rules. Damage only leaves tests missing."""
        found: list[Result] = []
        with contextlib.suppress(OSError, KeyError, KernlaneError):
            for folder in self._unread_attempts():
                found += _results_in(folder, manifest.sanitize)
        # Another worker may have taken the memory, so such a test has yet to run alone.
        results = worst_by_id(result for result in found if not result.out_of_memory).values()
        return [_without_text(result) if manifest.passed_env else result for result in results]

    def _records(self) -> list[dict[str, object]]:
        with contextlib.suppress(OSError):
            return Journal(self.path).read_new()
        return []

    def _unread_attempts(self) -> list[Path]:
        records, keeper = self._records(), self.path.parent.parent / self.keeper()
        read = {str(record.get("read")) for record in records}
        started = [keeper / str(record["started"]) for record in records if "started" in record]
        unread = [path for path in started if path.name not in read and layout.ATTEMPT.matches(path)]
        # A later run of the keeper alone would have put other attempts there.
        is_same_run = unread and read_record(keeper / layout.MANIFEST, Manifest).run == records[0]["run"]
        return unread if is_same_run else []


def _results_in(folder: Path, sanitize: str | None) -> Iterator[Result]:
    running: dict[str, Began] = {}
    building: dict[str, Building] = {}
    unconfirmed: dict[str, Result] = {}

    def located(result: Result, worker: str) -> Result:
        return replace(result, log=f"../{folder.parent.name}/{folder.name}/{log_path(folder, worker).name}")

    events = folder / layout.EVENTS
    for event in decode(Journal(events).read_new()) if events.exists() else ():
        match event:
            case Began():
                running[event.worker] = event
            case Building():
                building[event.worker] = event
            case Ended():
                running.pop(event.worker, None)
                if event.result and may_be_orphaned(event):
                    unconfirmed[event.worker] = event.result
                elif event.result:
                    yield located(event.result, event.worker)
            case Exited() if event.worker in unconfirmed:
                yield located(unconfirmed.pop(event.worker), event.worker)
            case Exited() if began := running.pop(event.worker, None):
                death = result_of_death(
                    folder, began, building.get(event.worker), event.code, sanitize=sanitize
                )
                yield located(death, event.worker)


def _without_text(result: Result) -> Result:
    return replace(result, message=_WITHHELD, output="") if result.message or result.output else result
