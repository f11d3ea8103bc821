"""Hold what the shards reported against what was planned. All pure."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from kernlane.config.request import Kind
from kernlane.model.conditions import conditions_of, contrast, fingerprint
from kernlane.model.machine_code import CodeComparison
from kernlane.model.manifest import Manifest, Unplanned
from kernlane.model.matrix import Column, Load, Matrix
from kernlane.model.mix_ups import digests_of, mix_up
from kernlane.model.mutation_score import MutationScore
from kernlane.model.plan import Plan
from kernlane.model.results import Result, State, worst_by_id
from kernlane.model.timings import Benchmark
from kernlane.source.snapshot import Source


@dataclass(frozen=True)
class ShardReport:
    manifest: Manifest
    plan: Plan
    results: tuple[Result, ...]
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImportedReport:
    """Another producer's JUnit file. It has no plan to be held against."""

    label: str
    identity: str
    results: tuple[Result, ...]
    problems: tuple[str, ...]


@dataclass(frozen=True)
class Evidence:
    shards: tuple[ShardReport, ...] = ()
    unplanned: tuple[Unplanned, ...] = ()
    problems: tuple[str, ...] = ()
    imported: tuple[ImportedReport, ...] = ()
    benchmarks: tuple[Benchmark, ...] = ()
    machine_code: tuple[CodeComparison, ...] = ()
    mutations: tuple[MutationScore, ...] = ()

    def kinds(self) -> dict[str, Kind | None]:
        """Of each column."""
        return {
            **{report.label: None for report in self.imported},
            **{run.column: run.kind for run in self.unplanned},
            **{shard.manifest.column: shard.manifest.kind for shard in self.shards},
        }


def reconcile(
    evidence: Evidence, *, expect: Sequence[str] = (), one_shard: bool = False, mixed_revisions: bool = False
) -> Matrix:
    """The matrix of these runs. With `one_shard`, the verdict is on that shard and not on its column."""
    absent = [name for name in expect if name not in evidence.kinds()]
    evidence, notes = _with_unlike_runs_apart(evidence)
    kinds = dict.fromkeys(absent) | evidence.kinds()
    # The cheapest evidence first: the interpreter, then cards, then compile checks.
    names = sorted(kinds, key=lambda name: (kinds[name] is not Kind.CPU, kinds[name] is Kind.COMPILE, name))
    columns = tuple(_column(name, kinds[name], evidence, one_shard) for name in names)
    notes += [f"{c.name}: {note}" for c in columns for affected in c.affected for note in affected.notes]
    notes += [_shard_note(shard) for shard in evidence.shards if one_shard]
    problems = list(evidence.problems) or ([] if columns else ["no run of tests was given"])
    if mixture := _mixed_revisions(evidence.shards):
        if mixed_revisions:
            notes.append(mixture)
        else:
            problems.append(f"{mixture}; run them on one revision, or pass --mixed-revisions")
    matrix = Matrix(columns, tuple(problems), tuple(notes))
    matrix = functools.reduce(with_benchmark, evidence.benchmarks, matrix)
    matrix = functools.reduce(_with_mutation_score, evidence.mutations, matrix)
    return functools.reduce(with_code_comparison, evidence.machine_code, matrix)


def with_benchmark(matrix: Matrix, benchmark: Benchmark) -> Matrix:
    matrix = _with_remarks(matrix, benchmark.gpu, benchmark)
    changes = (*matrix.changes, *benchmark.slowdowns())
    return replace(matrix, benchmarks=(*matrix.benchmarks, benchmark), changes=changes)


def with_code_comparison(matrix: Matrix, comparison: CodeComparison) -> Matrix:
    matrix = _with_remarks(matrix, comparison.column, comparison)
    changes = (*matrix.changes, *comparison.new_spills())
    return replace(matrix, machine_code=(*matrix.machine_code, comparison), changes=changes)


def _with_mutation_score(matrix: Matrix, score: MutationScore) -> Matrix:
    matrix = _with_remarks(matrix, score.job, replace(score, notes=(score.totals, *score.notes)))
    return replace(matrix, changes=(*matrix.changes, *score.survivors()))


def _with_remarks(matrix: Matrix, where: str, found: Benchmark | CodeComparison | MutationScore) -> Matrix:
    problems, notes = ([f"{where}: {text}" for text in texts] for texts in (found.problems, found.notes))
    return replace(matrix, problems=(*matrix.problems, *problems), notes=(*matrix.notes, *notes))


def _with_unlike_runs_apart(evidence: Evidence) -> tuple[Evidence, list[str]]:
    """Runs of one column under different conditions each get a column, and a note says why.

    Shards of which no run is whole stay together, as the parts of one run that do not fit.
    """
    shards, notes = list[ShardReport](), []
    for column in dict.fromkeys(shard.manifest.column for shard in evidence.shards):
        members = [shard for shard in evidence.shards if shard.manifest.column == column]
        conditions = conditions_of([shard.manifest for shard in members])
        names = [f"{column}+{fingerprint(each)}" for each in conditions]
        runs = dict(zip(names, conditions, strict=True))
        apart = [
            replace(s, manifest=replace(s.manifest, column=n)) for s, n in zip(members, names, strict=True)
        ]
        parts = ([shard for shard in apart if shard.manifest.column == name] for name in runs)
        if len(runs) > 1 and any(not any(_absent_shards(part)) for part in parts):
            notes.append(f"{' and '.join(runs)} are unlike runs of {column}: {contrast([*runs.values()])}")
            members = apart
        shards += members
    return replace(evidence, shards=tuple(shards)), notes


def _column(name: str, kind: Kind | None, evidence: Evidence, one_shard: bool) -> Column:
    if imported := [report for report in evidence.imported if report.label == name]:
        return _imported_column(name, imported)
    if kind is None:
        return Column(name, kind, problems=("it was expected, and no run of it was found",))
    shards = [shard for shard in evidence.shards if shard.manifest.column == name]
    problems = [run.problem for run in evidence.unplanned if run.column == name]
    problems += [problem for shard in shards for problem in shard.problems]
    problems += _mix_ups(shards)
    results = [result for shard in shards for result in _checked(shard)]
    if not one_shard:
        for plan, number, problem in _absent_shards(shards):
            problems.append(problem)
            results += [Result(test, State.MISSING, message=problem) for test in plan.ids(number)]
    if any(not (any(s.plan.shards) or s.plan.settled or s.plan.unaffected) for s in shards):
        problems.append("no test was selected; check the paths, --stage and the arguments for pytest")
    # One shard of several may get only skips, as long as the column does better.
    has_siblings = one_shard and any(len(s.plan.shards) > 1 and any(s.plan.shards) for s in shards)
    if not (has_siblings or problems or any(shard.plan.unaffected for shard in shards)):
        problems += _idle(results)
    shards.sort(key=lambda shard: shard.manifest.shard)
    manifests, loads = tuple(shard.manifest for shard in shards), tuple(map(_load, shards))
    planned = (case for shard in shards for case in shard.plan.shards[shard.manifest.shard - 1])
    parameters = {case.id: case.parameters for case in planned if case.parameters}
    distinct = tuple(dict.fromkeys(problems))
    affected = tuple({s.manifest.plan_digest: s.plan.affected for s in shards if s.plan.affected}.values())
    for each in affected:
        results = [replace(r, reason=r.reason or each.reason_for(r.id)) for r in results]
    by_id = worst_by_id(results)
    return Column(name, kind, by_id, distinct, manifests, loads, parameters=parameters, affected=affected)


def _imported_column(name: str, reports: Sequence[ImportedReport]) -> Column:
    results = worst_by_id(result for report in reports for result in report.results)
    problems = [problem for report in reports for problem in report.problems] or _idle(results.values())
    identities = tuple(report.identity for report in reports)
    return Column(name, None, results, tuple(dict.fromkeys(problems)), imports=identities)


def _idle(results: Iterable[Result]) -> list[str]:
    return (
        [] if any(result.state.is_pass or result.state.is_bad for result in results) else ["no test passed"]
    )


def _load(shard: ShardReport) -> Load:
    cases = shard.plan.shards[shard.manifest.shard - 1]
    planned, taken = sum(case.seconds for case in cases), sum(result.seconds for result in shard.results)
    return Load(shard.manifest.shard, len(cases), round(planned, 3), round(taken, 3))


def _checked(shard: ShardReport) -> list[Result]:
    """A result for every planned test. Beyond the plan, only a fault counts."""
    reported = worst_by_id(shard.results)
    planned = [
        reported.pop(test)
        if test in reported
        else Result(test, State.MISSING, message="no result was reported")
        for test in shard.plan.ids(shard.manifest.shard)
    ]
    return planned + [result for result in reported.values() if result.state.is_bad]


def _absent_shards(shards: Sequence[ShardReport]) -> Iterator[tuple[Plan, int, str]]:
    """Shards complete each other only if they have the same plan and conditions."""
    runs, conditions = defaultdict(list), conditions_of([shard.manifest for shard in shards])
    for shard, each in zip(shards, conditions, strict=True):
        runs[shard.manifest.plan_digest, fingerprint(each)].append(shard)
    hint = " (the others have another plan, seed, pytest arguments or versions)" if len(runs) > 1 else ""
    if unlike := contrast([*{fingerprint(each): each for each in conditions}.values()]):
        hint += f": {unlike}"
    for members in runs.values():
        plan, present = members[0].plan, {shard.manifest.shard for shard in members}
        for number in range(1, len(plan.shards) + 1):
            if number not in present:
                yield plan, number, f"shard {number} of {len(plan.shards)} is missing{hint}"


def _mix_ups(shards: Sequence[ShardReport]) -> Iterator[str]:
    """Shards that were planned on different machines must mean the same parameters by an id."""
    first_plans: dict[str, Plan] = {}
    for shard in shards:
        first = first_plans.setdefault(shard.manifest.plan_digest, shard.plan)
        if first != shard.plan:
            ours, theirs = (digests_of(chain(*plan.shards)) for plan in (first, shard.plan))
            if complaint := mix_up(ours, theirs):
                yield complaint


def _mixed_revisions(shards: Sequence[ShardReport]) -> str | None:
    columns: dict[Source, dict[str, None]] = defaultdict(dict)
    for shard in shards:
        columns[shard.manifest.source][shard.manifest.column] = None
    if all(one.same_as(other) for one in columns for other in columns):
        return None
    revisions = "; ".join(f"{', '.join(names)} at {source}" for source, names in columns.items())
    if len(set(map(str, columns))) == 1:
        revisions += "; they differ in a mode, a link, a submodule or another uncommitted change"
    return f"the runs are of different source revisions ({revisions})"


def _shard_note(shard: ShardReport) -> str:
    which = f"shard {shard.manifest.shard} of {len(shard.plan.shards)}"
    return f"this is {which} only; `kernlane matrix` joins them"
