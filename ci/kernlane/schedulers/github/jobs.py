"""The jobs of a workflow run."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kernlane.config.columns import BOUNDS, bench_column, column_name, mutate_job
from kernlane.config.settings import Project
from kernlane.config.variants import DEFAULT
from kernlane.schedulers.fleet import Posting, find_column, named_columns, pools_of, postings
from kernlane.util.errors import UsageError, suggest
from kernlane.util.noxfiles import defines_session
from kernlane.util.typed_data import plain

EVERYTHING = ("all",)
_GROUPS = ("all", "hosted", "compile", "gpu", "bench", BOUNDS)
_CPU_BOUNDS = column_name("cpu", sanitize=BOUNDS)
_MAX_JOBS = 256


@dataclass(frozen=True)
class Job:
    name: str
    session: str  # Of nox.
    column: str | None = None  # The one that the report is to expect of it.
    labels: tuple[str, ...] = ()  # Of a self-hosted runner. With none, it runs on one of GitHub's.
    shard: int | None = None
    shards: int | None = None
    engine: str | None = None
    stage: str | None = None
    compares: bool = False  # Its session takes `--against`.


def list_jobs(
    project: Project, words: Sequence[str], variants: Sequence[str] = (), stage: str | None = None
) -> list[Job]:
    planner = _Planner(project, variants, stage or None)
    jobs = list(dict.fromkeys(job for word in words for job in planner.jobs_for(word.lower())))
    if not any(job.column for job in jobs):
        fix = (
            "add a card of the fleet, or gpu"
            if project.settings.needs_gpu
            else "add cpu or a card of the fleet"
        )
        raise UsageError(f"{' '.join(words)!r} runs no test in this project; {fix}")
    if len(jobs) > _MAX_JOBS:
        raise UsageError(
            f"that makes {len(jobs)} jobs, and GitHub allows {_MAX_JOBS}; give the fleet fewer shards"
        )
    planned = {
        variant or DEFAULT
        for name, (_, variant) in named_columns(project).items()
        if any(job.column == name for job in jobs)
    }
    if unused := next((name for name in variants if name.lower() not in planned), None):
        raise UsageError(f"no job of {' '.join(words)!r} can run the variant {unused}; add gpu or a card")
    return jobs


def outputs(jobs: Sequence[Job]) -> dict[str, str]:
    """For the jobs that follow the plan: two job matrices, and the argument of `--expect`."""
    return {
        "hosted": json.dumps([plain(job) for job in jobs if not job.labels]),
        "gpu": json.dumps([plain(job) for job in jobs if job.labels]),
        "expect": ",".join(dict.fromkeys(job.column for job in jobs if job.column)),
    }


@dataclass(frozen=True)
class _Planner:
    project: Project
    variants: Sequence[str]
    stage: str | None

    def jobs_for(self, word: str) -> Iterator[Job]:
        verb, _, name = word.partition("-")
        columns = named_columns(self.project)
        if word in _GROUPS:
            yield from (job for member in self._members(word) for job in self.jobs_for(member))
        elif word in columns:
            yield from (job for posting in self._postings(word) for job in self._shards(posting))
        elif word == _CPU_BOUNDS:
            for job in self._shards(postings(self.project, ["cpu"], [DEFAULT])[0]):
                yield replace(job, name=f"{word}-{job.shard}", session=word, column=word)
        elif verb == "compile" and find_column(self.project, name)[0].can_compile:
            yield self._compile(name)
        elif verb == "bench" and find_column(self.project, name)[0].has_card:
            yield self._bench(name)
        elif verb == "mutate":
            yield from self._mutate(name or "cpu")
        else:
            raise UsageError(f"{word!r} names no job; {suggest(word, {*_GROUPS, *columns})}")

    def _members(self, group: str) -> list[str]:
        """Only what this project can run. `gpu` and `bench` insist that there be a card."""
        settings = self.project.settings
        cards = [t for t in map(self.project.table.find, settings.fleet) if t.has_card]
        if group in ("gpu", "bench") and not cards:
            raise UsageError("the fleet has no cards; add a table such as [tool.kernlane.fleet.h100]")
        gpu = [card.name for card in cards]
        compiled = [f"compile-{card.name}" for card in cards if card.can_compile and settings.compile]
        hosted = compiled if settings.needs_gpu else ["cpu", *compiled]
        bounds = [] if settings.needs_gpu else [_CPU_BOUNDS]
        groups = {"all": hosted + gpu, "hosted": hosted, "compile": compiled, "gpu": gpu, BOUNDS: bounds}
        return (groups | {"bench": [bench_column(card) for card in gpu]})[group]

    def _postings(self, name: str) -> list[Posting]:
        target, _ = find_column(self.project, name)
        # Its jobs would wait a day for a runner.
        if target.has_card and target.name not in pools_of(self.project):
            fix = f"add [tool.kernlane.fleet.{target.name}], or name compile-{target.name}"
            raise UsageError(f"the fleet has no {target.name}; {fix}")
        return postings(self.project, [name], self.variants)

    def _shards(self, posting: Posting) -> Iterator[Job]:
        target, column = posting.target, posting.column
        if not target.has_card and (target.name != "cpu" or posting.pool.runs_on):
            raise UsageError(
                f"only cpu runs without a card, on GitHub's runners; leave out {target.name}, or its runs_on"
            )
        session, labels = (f"gpu-{column}", _labels(posting)) if target.has_card else (column, ())
        stage = self.project.with_variant(posting.variant).variant.stage or self.stage
        for shard in range(1, posting.shards + 1):
            yield Job(
                f"{column}-{shard}", session, column, labels, shard, posting.shards, posting.engine, stage
            )

    def _compile(self, name: str) -> Job:
        target, variant = find_column(self.project, name)
        if not self.project.settings.compile:
            raise UsageError(f"compile-{name} has nothing to compile; set compile in [tool.kernlane]")
        if variant and target.name not in pools_of(self.project):
            raise UsageError(f"only the fleet's cards have sessions for variants; name compile-{target.name}")
        if self.project.with_variant(variant).variant.sanitize:
            raise UsageError(f"compile runs no kernel, so it has no use for {variant}'s sanitizer")
        column = column_name(target.name, variant=variant, compile_only=True)
        return Job(column, session=column, column=column, compares=True)

    def _bench(self, name: str) -> Job:
        """Without benchmarks for `kernlane bench`, the project's own session writes the `bench.json`."""
        posting, column = self._postings(name)[0], bench_column(name)
        _, variant = find_column(self.project, name)
        if self.project.with_variant(variant).variant.sanitize:
            raise UsageError(f"bench cannot time anything under {variant}'s sanitizer")
        if self.project.settings.bench:
            return Job(column, column, column, _labels(posting), engine=posting.engine, compares=True)
        if variant or not defines_session(self.project.root, "bench"):
            raise UsageError(f'{column} has nothing to time; set bench = ["PATH"] in [tool.kernlane]')
        return Job(column, "bench", labels=_labels(posting))

    def _mutate(self, name: str) -> Iterator[Job]:
        """The mutants are dealt to as many shards as the tests are."""
        target = self.project.table.find(name).name
        session = mutate_job(target)
        for job in self._shards(replace(self._postings(target)[0], variant=None)):
            yield replace(job, name=f"{session}-{job.shard}", session=session, column=None)


def _labels(posting: Posting) -> tuple[str, ...]:
    return posting.pool.runs_on or ("self-hosted", posting.target.name)
