"""The name of every file in a run folder, and which of them kernlane may delete.

results/h100/
    matrix.{json,md,html}  junit.xml      the report
    unplanned-all.json                    only while, or if, the run has no plan
    setup-all/                            logs of the build, the probe and of collection
    shard-1-of-2/
        manifest.json  plan.json          written before any test starts
        journal.jsonl                     each result as it happens; the last for a test stands
        junit.xml                         always whole: a test with no result yet is `missing`
        dependencies.json.gz              what each test depended on, once the shard has ended
        unfinished                        until the last test process is seen to exit; lists attempts
        attempt-1/                        one start of pytest, with a log for each worker
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from kernlane.util.stamped_files import is_ours


@dataclass(frozen=True)
class Numbered:
    """A family of names that differ only where the template has `{}`."""

    template: str
    blank: str = r"\d+"  # What may stand there.

    def name(self, *parts: int | str) -> str:
        return self.template.format(*parts)

    @property
    def glob(self) -> str:
        return self.template.replace("{}", "*")

    def parts(self, path: Path) -> tuple[str, ...]:
        """What fills each blank in the path's name, or nothing if it is not of this family."""
        match = re.fullmatch(f"({self.blank})".join(map(re.escape, self.template.split("{}"))), path.name)
        return match.groups() if match else ()

    def matches(self, path: Path) -> bool:
        return bool(self.parts(path))


# The report.
MATRIX_JSON, MATRIX_MARKDOWN, MATRIX_HTML = "matrix.json", "matrix.md", "matrix.html"
JUNIT = "junit.xml"  # Each shard has one too.

# Beside the report.
ALL = "all"  # In place of a shard's number, in a run of every shard.
UNPLANNED = Numbered("unplanned-{}.json", rf"{ALL}|\d+")
SETUP = Numbered("setup-{}", rf"{ALL}|\d+")
SHARD = Numbered("shard-{}-of-{}")
BENCHMARK = "bench.json"
DURATIONS = "durations.json"

# In the setup folder.
BUILD_LOG = "build.log"
PROBE, PROBE_LOG = "probe.json", "probe.log"
COLLECT = Numbered("collect-{}")

# In a shard's folder.
MANIFEST, PLAN, JOURNAL = "manifest.json", "plan.json", "journal.jsonl"
UNFINISHED = "unfinished"
DEPENDENCIES = "dependencies.json.gz"
MEMORY_LOCK = "gpu-memory.lock"  # Beside the attempts, because several can share a card.
ATTEMPT = Numbered("attempt-{}")
TURNS = "turns"  # Holds the attempts in which benchmarks are timed.
BASE = "base"  # Holds the logs of the revision that `--against` names.
MACHINE_CODE = "machine-code.json"

# In the folder of one start of pytest, which collects or makes an attempt.
JOB, EVENTS = "job.json", "events.jsonl"
TRACES = "traces.jsonl"  # Only if the tests are traced.
MAIN = "pytest"  # The process that the host starts. Without xdist, it is also the only worker.
WORKER_LOG = Numbered("{}.log", rf"{MAIN}|gw\d+")
AFTERMATH = Numbered("aftermath-{}.json")

# In the folder of `kernlane mutate`.
MUTANTS_JSON, MUTANTS_HTML = "mutants.json", "mutants.html"
BASELINE = Numbered("unmutated-{}", rf"{ALL}|\d+")  # A run folder for each shard.
OUTCOMES = Numbered("outcomes-{}.jsonl", rf"{ALL}|\d+")
REPLAY = "replay"  # Holds the report of `--only`.
MUTANT_WORKER, TRIALS = Numbered("mutants-{}"), "trials.jsonl"  # One start of pytest, and what it is asked.
ACCEPTED_MUTANTS = "accepted-mutants.toml"  # The user's, in the project's root.

# A user's copy of one of our files has the stamp too, so only these names are ever deleted.
_REMOVABLE = {JUNIT, PROBE, PROBE_LOG, MANIFEST, PLAN, JOURNAL, UNFINISHED, MEMORY_LOCK, JOB, EVENTS}
_REMOVABLE |= {BUILD_LOG, DEPENDENCIES, TRACES, TURNS, BASE, MACHINE_CODE, TRIALS}
_REMOVABLE_FAMILIES = (UNPLANNED, SHARD, COLLECT, ATTEMPT, WORKER_LOG, AFTERMATH, MUTANT_WORKER)


def log_path(folder: Path, worker: str) -> Path:
    return folder / WORKER_LOG.name(worker)


def has_our_name(path: Path) -> bool:
    return path.name in _REMOVABLE or any(family.matches(path) for family in _REMOVABLE_FAMILIES)


def remove_ours(path: Path) -> None:
    """Delete the files with our name and stamp at or under `path`, and the folders which that empties."""
    if not has_our_name(path):
        return
    if is_ours(path):
        path.unlink(missing_ok=True)
    elif path.is_dir() and not path.is_symlink():
        for child in path.iterdir():
            remove_ours(child)
        with contextlib.suppress(OSError):
            path.rmdir()
