"""`kernlane bench`: an ordinary run checks and compiles the benchmarks side by side, then each is timed."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernlane.config.request import Request
from kernlane.contract import layout
from kernlane.contract.allotment import divide_machine, lane_width
from kernlane.contract.messages import BenchStage
from kernlane.evidence.reconcile import with_benchmark
from kernlane.measure.base import base_revision, commit_of
from kernlane.measure.rounds import compare_in_rounds
from kernlane.measure.sheet import Row, Sheet
from kernlane.measure.table import figures_table
from kernlane.measure.timekeeper import RESTS, Timekeeper, has_times
from kernlane.model.matrix import Matrix
from kernlane.model.plan import Case
from kernlane.model.results import Result
from kernlane.model.timings import Benchmark, Pace
from kernlane.preflight.gpu_locks import claim
from kernlane.report.terminal import print_table
from kernlane.run.prepare import Prepared
from kernlane.run.run import run
from kernlane.util.errors import KernlaneError
from kernlane.util.stamped_files import locked, read_record
from kernlane.util.text import counted, first_line, say

_UNFINISHED = "`kernlane bench` was stopped before its end, or is still going"


def bench(request: Request, against: str | None, threshold: float, cancelled: threading.Event) -> Matrix:
    commit = None if against is None else commit_of(request.project.root, against)
    timing = _Timing(request, commit, threshold)
    with locked(request.out):
        timing.save(_UNFINISHED)  # However this ends, older times must not pass for its own.
    return run(request, cancelled, timing.finish)


class _Timing:
    """What follows the checks of one `kernlane bench`. `finish` is called once, and fills in the sheet."""

    def __init__(self, request: Request, commit: str | None, threshold: float) -> None:
        self._request = request
        self._commit = commit
        self._threshold = threshold
        self._file = request.out / layout.BENCHMARK
        self._sheet = Sheet(request.target.name)
        if commit:
            self._sheet.against, self._sheet.threshold_percent = commit[:8], threshold

    def save(self, *more_problems: str) -> None:
        self._sheet.write(self._file, *more_problems)

    def finish(self, prepared: Prepared, matrix: Matrix) -> Matrix:
        (column,), (manifest,), machine = matrix.columns, prepared.shards.values(), prepared.machine
        sheet, variant = self._sheet, self._request.project.variant_name
        # A history keeps the times by this name.
        sheet.gpu = (machine.gpus[0].name if machine.gpus else "CPU") + (f" ({variant})" if variant else "")
        peers = {peer.lower() for r in column.results.values() for row in r.measured for peer in row.peers}
        libraries = {name: at for name, at in manifest.packages.items() if {name, name.split("-")[0]} & peers}
        sheet.versions = manifest.versions | libraries
        if cases := self._fit_to_time(prepared.plan.shards[0], column.results):
            width = lane_width(cases)
            with claim(machine.gpus, width, width, prepared.launcher.cancelled) as gpus:
                (lane,) = divide_machine(replace(machine, gpus=gpus), cases, shards=1, workers=1)
                (shard,) = prepared.shards
                keeper = Timekeeper(replace(lane, shared_gib=0), shard.path / layout.TURNS)
                self._time(prepared, keeper, cases, column.results)
        elif not (sheet.rows or any(result.state.is_bad for result in column.results.values())):
            sheet.problems.append("nothing was timed; a benchmark is a test that calls the fixture `bench`")
        self.save()
        if sheet.rows:
            print_table(figures_table(sheet))
        return with_benchmark(matrix, read_record(self._file, Benchmark))

    def _fit_to_time(self, cases: Sequence[Case], checked: Mapping[str, Result]) -> list[Case]:
        names = Counter(row.name for case in cases for row in checked[case.id].measured)
        fit = []
        for case in cases:
            result = checked[case.id]
            if twice := next((row.name for row in result.measured if names[row.name] > 1), None):
                self._fail(twice, f"{names[twice]} benchmarks have this name; pass each its own as name=")
            elif result.measured and result.state.is_bad:
                self._fail(result.measured[-1].name, result.message)
            elif result.measured and result.state.is_pass:
                fit.append(case)
        return fit

    def _time(
        self, prepared: Prepared, keeper: Timekeeper, cases: Sequence[Case], checked: Mapping[str, Result]
    ) -> None:
        say(f"timing {counted(len(cases), 'benchmark')}, with the card to itself")
        results, todo = dict[str, Result](), cases
        for _ in RESTS:
            peers = not self._request.options.no_peers
            results |= keeper.turn(prepared.launcher, todo, BenchStage.MEASURE, peers=peers)
            todo = [c for c in todo if results[c.id].state.is_pass and not has_times(results[c.id].measured)]
        for test, result in results.items():
            self._record(result, checked.get(test, result))
        if self._commit:
            self.save(_UNFINISHED)
            self._compare(prepared, keeper, self._commit, cases, checked)
        for row in self._sheet.rows.values():
            row.dropped_samples = keeper.dropped[row.name] if row.ours else None
        if keeper.was_blind:
            self._sheet.notes.append("the card does not say when it throttles, so no sample was dropped")
        if keeper.had_company:
            self._sheet.notes.append("another program was using the card, so the times may be too long")

    def _record(self, timed: Result, checked: Result) -> None:
        first = {row.name: row for row in checked.measured}
        if timed.state.is_bad:
            for name in first or [timed.id]:
                self._fail(name, f"{first_line(timed.message)}; see {timed.log}")
        elif not timed.state.is_pass:
            if first:
                self._sheet.problems.append(f"{timed.id} was not timed: {first_line(timed.message)}")
        elif [row.name for row in timed.measured] != list(first):
            self._fail(timed.id, "its rows have other names each time that it runs; give them fixed ones")
        else:
            for row in timed.measured:
                if has_times([row]):
                    self._sheet.add_times(first[row.name], row)
                else:
                    self._sheet.problems.append(
                        f"{row.name} has no time, since the card throttled even with rests; "
                        "check its cooling and power limit, or lock its clocks lower"
                    )

    def _compare(
        self,
        prepared: Prepared,
        keeper: Timekeeper,
        commit: str,
        cases: Sequence[Case],
        checked: Mapping[str, Result],
    ) -> None:
        sheet, (shard,) = self._sheet, prepared.shards
        timed = {name: row for name, row in sheet.rows.items() if row.ours}
        rows = {c: [timed[r.name] for r in checked[c.id].measured if r.name in timed] for c in cases}
        try:
            with base_revision(self._request, prepared.launcher, commit, shard.path / layout.BASE) as base:
                sheet.problems += compare_in_rounds(keeper, prepared.launcher, base, rows, self._threshold)
        except KernlaneError as error:
            sheet.problems.append(f"nothing was compared with {sheet.against}: {error}")
        if unclear := sum(row.against.verdict is Pace.UNCLEAR for row in timed.values() if row.against):
            sheet.notes.append(f"noise may hide a slowdown in {counted(unclear, 'row')}")

    def _fail(self, name: str, message: str) -> None:
        self._sheet.rows[name] = Row(name, error=first_line(message) or "it failed")
