"""The jobs of a workflow run. All pure."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernlane.config.columns import column_name
from kernlane.config.settings import Project
from kernlane.schedulers.fleet import Posting, postings
from kernlane.util.errors import UsageError, suggest
from kernlane.util.typed_data import plain

EVERYTHING = ("cpu", "compile", "gpu")
_MAX_JOBS = 256


@dataclass(frozen=True)
class Job:
    name: str
    session: str  # Of nox.
    column: str | None = None  # The one that the report is to expect of it.
    labels: tuple[str, ...] = ()  # Of a self-hosted runner. With none, it runs on one of GitHub's.
    shard: int | None = None
    shards: int | None = None


def list_jobs(project: Project, words: Sequence[str]) -> list[Job]:
    jobs = list(dict.fromkeys(job for word in words for job in _jobs_for(word.lower(), project)))
    if not any(job.column for job in jobs):
        raise UsageError(f"{' '.join(words)!r} runs no test in this project; add cpu or a card of the fleet")
    if len(jobs) > _MAX_JOBS:
        raise UsageError(
            f"that makes {len(jobs)} jobs, and GitHub allows {_MAX_JOBS}; give the fleet fewer shards"
        )
    return jobs


def outputs(jobs: Sequence[Job]) -> dict[str, str]:
    """For the jobs that follow the plan: two job matrices, and the argument of `--expect`."""
    return {
        "hosted": json.dumps([plain(job) for job in jobs if not job.labels]),
        "gpu": json.dumps([plain(job) for job in jobs if job.labels]),
        "expect": ",".join(dict.fromkeys(job.column for job in jobs if job.column)),
    }


def _jobs_for(word: str, project: Project) -> Iterator[Job]:
    verb, _, name = word.partition("-")
    if word == "gpu":
        for posting in _cards(project):
            yield from _shards(posting)
    elif word == "compile":
        for posting in _cards(project) if project.settings.compile else ():
            if posting.target.gpu:
                yield _compile(posting.target.name)
    elif word in project.table.targets:
        yield from _shards(_posting(word, project))
    elif verb == "compile" and project.table.find(name).gpu:
        yield _compile(name)
    elif verb == "bench" and project.table.find(name).has_card:
        yield Job(word, "bench", labels=_labels(_posting(name, project)))
    else:
        raise UsageError(f"{word!r} names no job; {suggest(word, {*EVERYTHING, *project.table.targets})}")


def _cards(project: Project) -> list[Posting]:
    if cards := [posting for posting in postings(project) if posting.target.has_card]:
        return cards
    raise UsageError("the fleet has no cards; add a table such as [tool.kernlane.fleet.h100]")


def _posting(name: str, project: Project) -> Posting:
    (posting,) = postings(project, [name])
    # Its jobs would wait a day for a runner.
    if posting.target.has_card and name not in map(str.lower, project.settings.fleet):
        raise UsageError(f"the fleet has no {name}; add [tool.kernlane.fleet.{name}], or name compile-{name}")
    return posting


def _shards(posting: Posting) -> Iterator[Job]:
    name = posting.target.name
    if not posting.target.has_card and (name != "cpu" or posting.pool.runs_on):
        raise UsageError(
            f"only cpu runs without a card, on GitHub's runners; leave out {name}, or its runs_on"
        )
    session, labels = (f"gpu-{name}", _labels(posting)) if posting.target.has_card else (name, ())
    for shard in range(1, posting.shards + 1):
        yield Job(f"{name}-{shard}", session, column_name(name), labels, shard, posting.shards)


def _compile(target: str) -> Job:
    name = f"compile-{target}"
    return Job(name, session=name, column=column_name(target, compile_only=True))


def _labels(posting: Posting) -> tuple[str, ...]:
    return posting.pool.runs_on or ("self-hosted", posting.target.name)
