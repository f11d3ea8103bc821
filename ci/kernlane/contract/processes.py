"""Which tests share a process, where pytest runs without xdist. All pure."""

from collections.abc import Sequence

from kernlane.contract.messages import Job
from kernlane.model.plan import Case, balance, units
from kernlane.model.results import file_of

# The cases of one start of pytest.
Batch = Sequence[Case]


def queues(job: Job, cases: Sequence[Case], workers: int) -> list[list[Batch]]:
    """The batches of a queue run one after another. Any `workers` queues may run side by side."""
    if job.isolate == "none" and any(gpu.exclusive for gpu in job.gpus):
        return [_apart_from_parents(cases)]
    if job.isolate == "none":
        return [[share] for share in balance(cases, workers) if share]
    longest_first = sorted(units(cases), key=lambda unit: -sum(case.seconds for case in unit))
    return [_batches(unit, job.isolate) for unit in longest_first]


def _apart_from_parents(cases: Sequence[Case]) -> list[Batch]:
    """A script or a test on several cards starts processes, which need a pytest that holds no card."""
    parents = {case.id: [case] for case in cases if "::" not in case.id or case.gpus > 1}
    return list(filter(None, [[case for case in cases if case.id not in parents], *parents.values()]))


def _batches(cases: Sequence[Case], isolate: str) -> list[Batch]:
    batches: dict[str, list[Case]] = {}
    for case in cases:
        batches.setdefault(file_of(case.id) if isolate == "file" else case.id, []).append(case)
    return list(batches.values())
