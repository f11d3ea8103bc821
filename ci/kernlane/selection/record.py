"""The record of a run: its files as they were, and what each test used."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from kernlane.contract import layout
from kernlane.contract.traces import PROCESS, Trace
from kernlane.evidence.runfolder import ShardFolder, shards_in
from kernlane.model.conditions import Conditions, conditions_of
from kernlane.model.manifest import Manifest
from kernlane.model.results import TEST_PROCESS, Result, State
from kernlane.selection.files import Files, outlines_of
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import DamagedFileError, read_record, write_record
from kernlane.util.typed_data import parse


@dataclass(frozen=True)
class Tested:
    state: State
    seconds: float
    uses: str  # A line for each unit. One string is much the quickest to read back. A crash leaves none.


@dataclass(frozen=True)
class Record:
    """The fields that a `Trace` has too are explained there."""

    column: str
    started: str
    revision: str
    commit: str | None
    software: Conditions
    machine: Conditions
    suite: tuple[str, ...]  # The paths and scripts that the run was given.
    files: dict[str, str]  # The digest of each.
    unlisted: tuple[str, ...]  # The files and folders that are known only because a test asked for them.
    definitions: dict[str, dict[str, str]]  # Of each Python file that a test may have used, their digests.
    tests: dict[str, Tested]
    links: dict[str, tuple[str, ...]]
    watched: tuple[str, ...]
    unwatched: tuple[str, ...]
    packages: tuple[str, ...]
    has_stray_fault: bool = False  # Something went wrong, and any of its tests may have been the cause.

    def __str__(self) -> str:
        return f"the run of {self.revision} at {self.started[:16].replace('T', ' ')}"

    @property
    def loaded(self) -> set[str]:
        return {*self.watched, *self.unwatched}

    def only(self, tests: Iterable[str]) -> "Record":
        return replace(self, tests={test: self.tests[test] for test in tests})


def software_of(manifest: Manifest) -> Conditions:
    """All but the source and the machine that could change a result. A stage only leaves files out."""
    conditions = conditions_of([manifest])[0] | {"the timeout": f"{manifest.timeout:g} s"}
    conditions |= {f"${name}": "passed on" for name in manifest.passed_env}
    return {name: value for name, value in conditions.items() if name != "the stage"}


def machine_of(manifest: Manifest) -> Conditions:
    cards = ", ".join(sorted(gpu.name for gpu in manifest.machine.gpus))
    return {"the list of cards": cards or "empty", "the driver": manifest.machine.driver or "absent"}


def write_records(shards: Mapping[ShardFolder, Manifest], files: Files, kept: Record | None) -> None:
    """Give each shard the record of its tests. The first also gets those of `kept`, which did not run."""
    # Shards that share a lane share its attempts.
    paths = [path for shard in shards for path in shard.path.glob(f"{layout.ATTEMPT.glob}/{layout.TRACES}")]
    traces = [parse(Trace, line, path.name) for path in paths for line in Journal(path).read_new()[1:]]
    if kept:
        used = _union(test.uses.split("\n") for test in kept.tests.values())
        traces.append(Trace("", used, kept.links, kept.watched, kept.unwatched, kept.packages))
    uses = _merged({trace.test: trace.uses} for trace in traces)
    common = _without_tests(next(iter(shards.values())), traces, files)
    for shard, manifest in shards.items():
        results = shard.read_journal(manifest.run).values()
        tests = {r.id: Tested(_own_state(r), r.seconds, "\n".join(uses.get(r.id, ()))) for r in results}
        tests |= kept.tests if kept and manifest.shard == 1 else {}
        is_stray = any(r.id == TEST_PROCESS or r.shared_teardown_failed for r in results)
        record = replace(common, tests=tests, has_stray_fault=is_stray or shard.unfinished.exists())
        write_record(shard.path / layout.DEPENDENCIES, record, indent=None)


def _own_state(result: Result) -> State:
    """A known failure is excused only until a date."""
    is_excused = result.state is State.XFAILED and result.message.startswith("known failure")
    return State.FAILED if is_excused else result.state


def _without_tests(manifest: Manifest, traces: Sequence[Trace], files: Files) -> Record:
    links = _merged(trace.links for trace in traces)
    watched, unwatched = _union(t.watched for t in traces), _union(t.unwatched for t in traces)
    units = set[str]().union(*links.values(), *(trace.uses for trace in traces))
    touched = {
        *watched,
        *unwatched,
        *(name for name in units if "::" not in name and not name.startswith("(")),
    }
    digests = files.digests(touched)
    outlines = outlines_of(files.root, (set(digests) if PROCESS in units else touched) - files.edited)
    return Record(
        column=manifest.column,
        started=manifest.started,
        revision=str(manifest.source),
        commit=manifest.source.commit,
        software=software_of(manifest),
        machine=machine_of(manifest),
        suite=(*manifest.selection.paths, *manifest.selection.scripts),
        files=digests,
        unlisted=tuple(sorted(touched - files.listed.keys())),
        definitions={name: outline.digests() for name, outline in sorted(outlines.items())},
        tests={},
        links=links,
        watched=watched,
        unwatched=unwatched,
        packages=_union(trace.packages for trace in traces),
    )


def read_run(folders: Iterable[Path], column: str) -> Record | None:
    """The record of the latest run of that column in the folders, at any depth. Raises if one is damaged."""
    records = []
    for shard in chain.from_iterable(map(shards_in, folders)):
        manifest, _ = shard.read_manifest()
        if manifest.column == column and (path := shard.path / layout.DEPENDENCIES).exists():
            if (record := read_record(path, Record)).revision != str(manifest.source):
                raise DamagedFileError(f"{path} is from another run")
            records.append(record)
    if not records:
        return None
    latest = max(records, key=lambda record: record.started)
    return joined([record for record in records if _is_alike(record, latest)])


def _is_alike(one: Record, other: Record) -> bool:
    same_files = all(other.files.get(name, digest) == digest for name, digest in one.files.items())
    return same_files and (one.revision, one.software) == (other.revision, other.software)


def joined(records: Sequence[Record]) -> Record:
    """Of shards that ran on the same files. A test that ran twice keeps its worse state."""
    tests = [pair for record in records for pair in record.tests.items()]
    return replace(
        records[0],
        files={name: digest for record in records for name, digest in record.files.items()},
        unlisted=_union(record.unlisted for record in records),
        definitions={name: each for record in records for name, each in record.definitions.items()},
        tests=dict(sorted(tests, key=lambda pair: -pair[1].state.rank)),
        links=_merged(record.links for record in records),
        watched=_union(record.watched for record in records),
        unwatched=_union(record.unwatched for record in records),
        packages=_union(record.packages for record in records),
        has_stray_fault=any(record.has_stray_fault for record in records),
    )


def _union(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(sorted({name for group in groups for name in group}))


def _merged(mappings: Iterable[Mapping[str, Iterable[str]]]) -> dict[str, tuple[str, ...]]:
    merged: dict[str, set[str]] = defaultdict(set)
    for mapping in mappings:
        for key, names in mapping.items():
            merged[key].update(names)
    return {key: tuple(sorted(names)) for key, names in merged.items()}
