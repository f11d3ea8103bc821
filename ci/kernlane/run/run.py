"""One run, from the request to the report."""

import contextlib
import datetime
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from kernlane.config.request import Kind, Request
from kernlane.contract import layout
from kernlane.contract.allotment import divide_machine, lane_width
from kernlane.evidence.reconcile import Evidence, reconcile
from kernlane.evidence.runfolder import RunFolder, read_evidence
from kernlane.model.manifest import Unplanned
from kernlane.model.matrix import Matrix
from kernlane.model.results import State
from kernlane.preflight.gpu_locks import claim
from kernlane.report import write_report
from kernlane.report.progress import Progress
from kernlane.run.lane import LaneRun
from kernlane.run.policy import Policy
from kernlane.run.prepare import Prepared, find_measurements, prepare
from kernlane.run.resume import has_run_to_resume, take_over
from kernlane.run.shard_results import Ledger
from kernlane.selection.tracking import Tracking
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.full_disk import write_record_over
from kernlane.util.scratch import clear_abandoned
from kernlane.util.stamped_files import DamagedFileError, is_ours, locked, write_record

_PAUSE_PER_TEST = 0.01
_KILLED = "the run was killed, or is still going; `kernlane matrix` on this folder shows how far it got"


def run(
    request: Request, cancelled: threading.Event, finish: Callable[[Prepared, Matrix], Matrix] | None = None
) -> Matrix:
    """Run, and leave a report in `--out` that is never an older run's, however this ends.

    `finish` may add to the matrix before it is reported, while the folder and the build are still held.
    """
    folder = RunFolder(request.out, request.options.shard)
    policy = Policy(request.project.settings, request.target, datetime.date.today())
    with locked(folder.path, shared=bool(folder.only)), locked(folder.setup), contextlib.ExitStack() as held:
        clear_abandoned()
        measured = find_measurements(request)
        # A resume that is refused leaves the run that it was to continue as it is.
        resuming = request.options.resume and has_run_to_resume(folder)
        request = replace(request, options=replace(request.options, resume=resuming))
        is_traced = request.kind is not Kind.COMPILE and not request.options.bench
        tracking = Tracking.begin(request) if is_traced else None
        if not resuming:
            _report_unplanned(request, folder, _KILLED)
        try:
            prepared = prepare(request, folder, policy, measured, tracking, cancelled, held)
        except CannotRunError as error:
            return _report_unplanned(request, folder, str(error))
        except UsageError as error:
            if not resuming:
                _report_unplanned(request, folder, str(error), refused=True)
            raise
        if resuming:
            _report_unplanned(request, folder, _KILLED)
        try:
            _run_shards(request, prepared, folder, policy)
            if tracking and not cancelled.is_set():
                tracking.finish(prepared.shards, prepared.plan, prepared.launcher.root)
            matrix = reconcile(read_evidence(prepared.shards, folder.path), one_shard=bool(folder.only))
            matrix = finish(prepared, matrix) if finish else matrix
            write_report(matrix, folder.path)
        except OSError as error:  # What is stored by now is this run's, and can be resumed.
            return Matrix((), (f"{error}; check that --out can be written and has room, then --resume",))
        return matrix


def hide_older_run(out: Path, shard: int | None, problem: str) -> None:
    """After a refusal, keep the run that was to be replaced from being read as the new one."""
    folder = RunFolder(out, shard)
    if not (shards := folder.existing_shards()):
        return
    # Nobody holds a folder that is not there, and a full disk has no room for it.
    setup = locked(folder.setup) if folder.setup.exists() else contextlib.nullcontext()
    with contextlib.suppress(DamagedFileError, OSError), locked(out, shared=bool(shard)), setup:
        manifest, _ = shards[0].read_manifest()
        unplanned = Unplanned(manifest.column, manifest.kind, problem, shard, not has_run_to_resume(folder))
        try:
            write_record(folder.unplanned, unplanned)
        except OSError:
            # A resume writes this file again from the journal.
            write_record_over(shards[0].junit, folder.unplanned, unplanned)


def hide_older_report(out: Path, problem: str) -> None:
    if is_ours(out / layout.MATRIX_JSON):
        with locked(out):
            try:
                write_report(Matrix((), (problem,)), out)
            except OSError:
                for name in (layout.MATRIX_JSON, layout.MATRIX_MARKDOWN, layout.MATRIX_HTML, layout.JUNIT):
                    if is_ours(out / name):
                        (out / name).unlink()


@contextlib.contextmanager
def cancel_on_signals() -> Iterator[threading.Event]:
    """Turn Ctrl-C, a scheduler's SIGTERM or a closed terminal into an orderly end with a report."""
    cancelled = threading.Event()
    # `nohup` ignores SIGHUP on purpose.
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    # Setting an event takes a lock, which the interrupted code may hold, so a thread does it.
    before = {
        number: signal.signal(number, lambda *_: threading.Thread(target=cancelled.set).start())
        for number in (signal.SIGINT, signal.SIGTERM, *hangup)
    }
    try:
        yield cancelled
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _report_unplanned(request: Request, folder: RunFolder, problem: str, *, refused: bool = False) -> Matrix:
    afresh = not (refused or request.options.resume)
    unplanned = Unplanned(request.column, request.kind, problem, folder.only, afresh)
    write_record(folder.unplanned, unplanned)
    matrix = reconcile(Evidence(unplanned=(unplanned,)))
    write_report(matrix, folder.path)
    return matrix


def _run_shards(request: Request, prepared: Prepared, folder: RunFolder, policy: Policy) -> None:
    progress, options = Progress(request.column), request.options
    ledgers = [Ledger(*shard, prepared.plan, progress.advance) for shard in prepared.shards.items()]
    take_over(ledgers, policy)
    for ledger in ledgers:
        ledger.save()
    folder.mark_planned()
    waiting = [c for ledger in ledgers for c in ledger.cases if ledger.results[c.id].state is State.MISSING]
    machine, width, launcher = prepared.machine, lane_width(waiting), prepared.launcher
    with claim(machine.gpus, width, width * len(ledgers), launcher.cancelled) as gpus:
        lanes = divide_machine(replace(machine, gpus=gpus), waiting, len(ledgers), options.workers)
        runs = [
            LaneRun(launcher, lane, ledgers[index :: len(lanes)], policy, options.retries or 0)
            for index, lane in enumerate(lanes)
        ]
        with progress.showing(
            [case.id for case in waiting], len(ledgers), sum(lane.workers for lane in lanes)
        ):
            _run_lanes(runs, ledgers, launcher.cancelled)


def _run_lanes(runs: list[LaneRun], ledgers: list[Ledger], cancelled: threading.Event) -> None:
    with ThreadPoolExecutor(len(runs)) as pool:
        try:
            _save_until_done([pool.submit(lane.run) for lane in runs], ledgers)
        except BaseException:
            cancelled.set()
            raise


def _save_until_done(futures: list[Future[None]], ledgers: list[Ledger]) -> None:
    # A save costs more for a larger suite, and the journals have every result anyway.
    pause = max(1.0, _PAUSE_PER_TEST * sum(len(ledger.cases) for ledger in ledgers))
    pending = set(futures)
    while pending:
        done, pending = wait(pending, pause, FIRST_EXCEPTION)
        for ledger in ledgers:
            ledger.save()
        for future in done:
            future.result()
