"""`kernlane compile --against`: hold a compile check's kernels against an earlier run's, or a revision's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.config.request import Request
from kernlane.contract import layout
from kernlane.contract.allotment import divide_machine
from kernlane.evidence.reconcile import reconcile, with_code_comparison
from kernlane.evidence.runfolder import gather
from kernlane.measure.base import base_revision, commit_of
from kernlane.measure.starts import run_cases
from kernlane.model.machine_code import CodeComparison, code_changes
from kernlane.model.matrix import Matrix
from kernlane.model.results import Result, State
from kernlane.run.prepare import Prepared
from kernlane.util.errors import KernlaneError, UsageError
from kernlane.util.stamped_files import write_record
from kernlane.util.text import counted, first_line, say

_UNFINISHED = "the comparison of machine code was stopped before its end, or is still going"


@dataclass(frozen=True)
class Baseline:
    """What one column is compared with: an earlier run's results, or else a commit that is yet to compile."""

    request: Request
    name: str
    results: tuple[Result, ...] = ()
    commit: str | None = None
    triton: str | None = None

    def finish(self, prepared: Prepared, matrix: Matrix) -> Matrix:
        (column,), (shard,) = matrix.columns, prepared.shards
        fail, file = self.request.project.settings.fail_new_spills, shard.path / layout.MACHINE_CODE
        comparison = CodeComparison(column.name, self.name, fail_new_spills=fail, problems=(_UNFINISHED,))
        write_record(file, comparison)
        try:
            before = self._compiled(prepared, self.commit) if self.commit else self.results
            comparison = _compared(comparison, before, column.results.values())
        except KernlaneError as error:
            comparison = replace(comparison, problems=(f"nothing was compared with {self.name}: {error}",))
        if self.triton not in (None, triton := prepared.shards[shard].versions.get("triton")):
            note = f"{self.name} was compiled with Triton {self.triton}, and this run with {triton}"
            comparison = replace(comparison, notes=(*comparison.notes, note))
        write_record(file, comparison)
        return with_code_comparison(matrix, comparison)

    def _compiled(self, prepared: Prepared, commit: str) -> tuple[Result, ...]:
        (shard,) = prepared.shards
        say(f"compiling {self.name}, to compare with it")
        with base_revision(
            self.request, prepared.launcher, commit, folder := shard.path / layout.BASE
        ) as base:
            (lane,) = divide_machine(prepared.machine, base.cases, 1, self.request.options.workers)
            return (*base.faults, *run_cases(base.launcher, base.cases, lane, folder).values())


def find_baseline(request: Request, against: str) -> Baseline:
    """Call it before the run, which may replace the very folder that was named."""
    if not (against and Path(against).is_dir()):
        commit = commit_of(request.project.root, against, ", and no run folder")
        return Baseline(request, commit[:8], commit=commit)
    columns = reconcile(gather([Path(against)], Path(against))).columns
    column = next((column for column in columns if column.name == request.column), None)
    if not (column and any(result.kernels for result in column.results.values())):
        fix = f"name the folder of an earlier `kernlane compile {request.target.name}`, or a commit"
        raise UsageError(f"--against: {against} holds no kernels of {request.column}; {fix}")
    manifest = column.manifests[0]
    results, triton = tuple(column.results.values()), manifest.versions.get("triton")
    return Baseline(request, str(manifest.source), results, triton=triton)


def _compared(
    comparison: CodeComparison, before: Iterable[Result], after: Iterable[Result]
) -> CodeComparison:
    """A case that one side did not compile to its end would make kernels seem new, or gone."""
    before, after, name = list(before), list(after), comparison.against
    broken = [r for r in before if r.state.is_bad or r.state is State.MISSING]
    unfit = {r.id for r in (*broken, *after) if r.state.is_bad or r.state is State.MISSING}
    old, new = ({r.id: r.kernels for r in side if r.id not in unfit} for side in (before, after))
    notes, problems = list[str](), list[str]()
    if broken:
        why = f"{counted(len(broken), 'case')} did not compile at {name}, such as {broken[0].id}"
        # A change that mends a failing case must be able to pass.
        in_doubt = not any(old.values()) or any(r.state is State.MISSING for r in broken)
        (problems if in_doubt else notes).append(f"not compared: {why}: {first_line(broken[0].message)}")
    if any(not kernel.code for kernels in old.values() for kernel in kernels):
        notes.append(f"the run of {name} recorded no machine code, so only the resources were compared")
    changes = () if problems else code_changes(old, new)
    if not (changes or problems):
        notes.append(f"no kernel differs from {name}")
    return replace(comparison, changes=changes, problems=tuple(problems), notes=tuple(notes))
