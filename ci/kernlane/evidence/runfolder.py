"""Write a run folder, and read one back. `contract/layout.py` names its files."""

import functools
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.layout import has_our_name, remove_ours
from kernlane.evidence.junit import read_junit
from kernlane.evidence.reconcile import Evidence, ShardReport
from kernlane.evidence.unfinished import Unfinished
from kernlane.model.machine_code import CodeComparison
from kernlane.model.manifest import Manifest, Unplanned
from kernlane.model.mutation_score import MutationScore
from kernlane.model.plan import Plan
from kernlane.model.results import Result, State, worst_by_id
from kernlane.model.timings import Benchmark
from kernlane.util.errors import UsageError
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import (
    DamagedFileError,
    check_format,
    is_ours,
    read_record,
    resolved,
    write_record,
)
from kernlane.util.typed_data import parse, plain


@dataclass(frozen=True)
class ShardFolder:
    path: Path

    @property
    def junit(self) -> Path:
        return self.path / layout.JUNIT

    @property
    def unfinished(self) -> Unfinished:
        return Unfinished(self.path / layout.UNFINISHED)

    def journal(self) -> Journal:
        return Journal(self.path / layout.JOURNAL)

    def create(self, manifest: Manifest, plan: Plan) -> None:
        write_record(self.path / layout.PLAN, plan, indent=None)
        self.journal().start(run=manifest.run)
        for result in plan.settled if manifest.shard == 1 else ():
            self.journal().append(plain(result))
        write_record(self.path / layout.MANIFEST, manifest)

    def read_manifest(self) -> tuple[Manifest, Plan]:
        manifest = read_record(self.path / layout.MANIFEST, Manifest)
        plan = read_record(self.path / layout.PLAN, Plan)
        if plan.digest() != manifest.plan_digest or not 1 <= manifest.shard <= len(plan.shards):
            raise DamagedFileError(f"{self.path / layout.PLAN} is not the plan of the manifest beside it")
        return manifest, plan

    def read_journal(self, run: str, locate: Callable[[str], str] = str) -> dict[str, Result]:
        journal = self.journal()
        try:
            header, *records = journal.read_new()
            for record in records:
                record["log"] = locate(record.get("log", ""))
            results = [parse(Result, record, "result") for record in records]
        except (OSError, TypeError, ValueError, UsageError):
            raise DamagedFileError(f"{journal.path} is absent or damaged") from None
        check_format(header.get("format"), journal.path)
        if header.get("run") != run:
            raise DamagedFileError(f"{journal.path} is from another run")
        return {result.id: result for result in results}

    def read(self, report_folder: Path) -> ShardReport:
        """The worse of what the journal and the XML say, except where the journal is just ahead."""
        manifest, plan = self.read_manifest()
        journalled: dict[str, Result] = {}
        exported: list[Result] = []
        problems = []
        locate = functools.cache(lambda log: log and os.path.relpath(self.path / log, report_folder))
        try:
            journalled = self.read_journal(manifest.run, locate)
        except DamagedFileError as error:
            problems.append(str(error))
        try:
            exported = read_junit(self.junit, manifest.run, journalled)
        except DamagedFileError as error:
            problems.append(str(error))
        else:
            if absent := set(plan.ids(manifest.shard)) - {result.id for result in exported}:
                problems.append(f"{self.junit} lacks {len(absent)} of its tests, such as {min(absent)}")
        current = [
            replace(result, log=locate(result.log))
            for result in exported
            if result is not journalled.get(result.id)
            and (result.state is not State.MISSING or result.id not in journalled)
        ]
        latest = worst_by_id([*journalled.values(), *current])
        for result in self.unfinished.unread_results(manifest):
            if result.id in latest and latest[result.id].state is State.MISSING:
                latest[result.id] = replace(result, log=locate(result.log))
        results = latest.values()
        if self.unfinished.exists() and all(result.state is not State.MISSING for result in results):
            problems.append(f"{self.path.name} was stopped before pytest had exited; finish it with --resume")
        return ShardReport(manifest, plan, tuple(self._with_repro(results)), tuple(problems))

    def _with_repro(self, results: Iterable[Result]) -> Iterator[Result]:
        """Each bad one gets the command to paste in the working directory."""
        run, here = self.path.parent, Path.cwd()
        command = ["kernlane", "repro", str(run.relative_to(here) if run.is_relative_to(here) else run)]
        return (replace(r, repro=shlex.join([*command, r.id])) if r.state.is_bad else r for r in results)


@dataclass(frozen=True)
class RunFolder:
    """`--out`, as used by a run of one shard, or with `only` unset, of all."""

    path: Path
    only: int | None

    @property
    def setup(self) -> Path:
        return self.path / layout.SETUP.name(self.only or layout.ALL)

    @property
    def unplanned(self) -> Path:
        return self.path / layout.UNPLANNED.name(self.only or layout.ALL)

    def shard(self, number: int, count: int) -> ShardFolder:
        return ShardFolder(self.path / layout.SHARD.name(number, count))

    def existing_shards(self) -> list[ShardFolder]:
        paths = sorted(self.path.glob(layout.SHARD.name(self.only or "*", "*")))
        return [ShardFolder(path) for path in paths if _is_shard(path)]

    def clear_old_results(self, count: int) -> None:
        """Remove what this run replaces. One shard leaves its siblings, for `matrix` to check."""
        siblings_stand = self.only and not RunFolder(self.path, None).unplanned.exists()
        siblings = {self.shard(number, count).path for number in range(1, count + 1) if number != self.only}
        for path in self.path.glob(layout.SHARD.glob):
            if not (siblings_stand and path in siblings):
                remove_ours(path)

    def mark_planned(self) -> None:
        superseded = [self.unplanned, RunFolder(self.path, None).unplanned]
        markers = superseded if self.only else list(self.path.glob(layout.UNPLANNED.glob))
        for marker in markers:
            remove_ours(marker)


def gather(inputs: Iterable[Path], report_folder: Path) -> Evidence:
    """Everything that runs left in these folders, at any depth."""
    shards: dict[Path, None] = {}
    files: dict[Path, None] = {}
    problems = []
    for folder in inputs:
        if folder.name == layout.BENCHMARK:
            files[resolved(folder.parent) / folder.name] = None
            continue
        if is_ours(folder):
            continue  # `results/*` also names the report.
        if folder.is_file():
            raise UsageError(f"{folder} is a file; name a run folder, or for JUnit XML write LABEL={folder}")
        folder = resolved(folder)
        found = _shard_paths(folder)
        records = [*_below(folder, layout.UNPLANNED.glob), *_below(folder, layout.BENCHMARK)]
        records += filter(_is_mutation_report, _below(folder, layout.MUTANTS_JSON))
        if not (found or records):
            problems.append(f"{folder} holds no run" if folder.exists() else f"{folder} does not exist")
        shards |= dict.fromkeys(path for path in found if not _is_superseded(path))
        files |= dict.fromkeys(records)
    return read_evidence([*map(ShardFolder, shards), *files], report_folder, problems)


def shards_in(folder: Path) -> list[ShardFolder]:
    """At any depth."""
    return [ShardFolder(path) for path in _shard_paths(folder) if not _is_superseded(path)]


def read_evidence(
    sources: Iterable[ShardFolder | Path], report_folder: Path, problems: Iterable[str] = ()
) -> Evidence:
    reports, unplanned, benchmarks, code, mutations, problems = [], [], [], [], [], list(problems)
    for source in sources:
        try:
            if isinstance(source, ShardFolder):
                reports.append(source.read(report_folder))
                if (compared := source.path / layout.MACHINE_CODE).exists():
                    code.append(read_record(compared, CodeComparison))
            elif source.name == layout.BENCHMARK:
                benchmarks.append(read_record(source, Benchmark))
            elif source.name == layout.MUTANTS_JSON:
                mutations.append(read_record(source, MutationScore))
            else:
                unplanned.append(read_record(source, Unplanned))
        except DamagedFileError as error:
            problems.append(str(error))
    return Evidence(
        tuple(reports),
        tuple(unplanned),
        tuple(problems),
        benchmarks=tuple(benchmarks),
        machine_code=tuple(code),
        mutations=tuple(mutations),
    )


def _below(folder: Path, pattern: str) -> list[Path]:
    """Without what `mutate` ran with no mutant, which would pass for a second run of its column."""
    paths = sorted(folder.rglob(pattern))
    return [path for path in paths if not any(map(layout.BASELINE.matches, path.relative_to(folder).parents))]


def _is_mutation_report(path: Path) -> bool:
    """Other mutation tools use the file's name too."""
    return is_ours(path) and path.parent.name != layout.REPLAY


def _shard_paths(folder: Path) -> list[Path]:
    return list(filter(_is_shard, [folder, *_below(folder, layout.SHARD.glob)]))


def _is_shard(path: Path) -> bool:
    """An old shard's folder stays if someone left a file in it, but is then no shard."""
    if not (layout.SHARD.matches(path) and path.is_dir()):
        return False
    return any(has_our_name(file) and is_ours(file) for file in path.iterdir())


def _is_superseded(shard: Path) -> bool:
    """Whether a later run was to replace the shard, and stopped before it did."""
    number = layout.SHARD.parts(shard)[0]
    return any((shard.parent / layout.UNPLANNED.name(which)).exists() for which in (layout.ALL, number))
