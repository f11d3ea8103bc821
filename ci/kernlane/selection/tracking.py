"""Selection's part in one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kernlane.config.request import Request
from kernlane.evidence.runfolder import ShardFolder
from kernlane.model.affected import Affected
from kernlane.model.manifest import Manifest
from kernlane.model.plan import Plan
from kernlane.selection.choose import choose
from kernlane.selection.files import Files, digests_of, listed_files
from kernlane.selection.record import Record, write_records
from kernlane.selection.shelf import NoRecordError, find_record


@dataclass(frozen=True)
class Tracking:
    """A run begins this first, since the earlier run may be in the folder that it is about to clear.

    It calls `choose` once it has listed the tests, and `finish` when they have run. Both take the folder that
    the tests run in, which is a copy if the project has a build.
    """

    request: Request
    listed: dict[str, str]  # The digests of the checkout's files, before any test could change them.
    earlier: Record | None = None
    why_none: str = ""

    @classmethod
    def begin(cls, request: Request) -> Self:
        root, selection = request.project.root, request.selection
        listed = digests_of(root, listed_files(root))
        if (since := request.options.changed_since) is None:
            return cls(request, listed)
        try:
            suite = (*selection.paths, *selection.scripts)
            return cls(request, listed, find_record(since, request.column, root, suite))
        except NoRecordError as error:
            return cls(request, listed, why_none=str(error))

    def choose(self, tests: Sequence[str], manifest: Manifest, root: Path) -> Affected | None:
        """Nothing, unless `--changed-since` was given."""
        if self.earlier:
            return choose(self.earlier, self.request, manifest, Files(root, self.listed), tests)
        return Affected(everything=self.why_none) if self.why_none else None

    def finish(self, shards: Mapping[ShardFolder, Manifest], plan: Plan, root: Path) -> None:
        """What was true of an unaffected test still is, so the new record takes it over."""
        now = digests_of(self.request.project.root, self.listed)
        files = Files(root, self.listed, frozenset(n for n in self.listed if now.get(n) != self.listed[n]))
        # After --resume, the earlier run may not be the one that the plan was made from.
        earlier = None if self.request.options.resume else self.earlier
        write_records(shards, files, earlier.only(plan.unaffected) if earlier and plan.unaffected else None)
