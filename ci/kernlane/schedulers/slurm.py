"""A fleet's shards as Slurm job arrays, with a merge that follows them however they end."""

import hashlib
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kernlane.config.request import Options, Request, make_request
from kernlane.contract import layout
from kernlane.evidence.runfolder import RunFolder
from kernlane.history import write_durations
from kernlane.model.manifest import Unplanned
from kernlane.model.matrix import Matrix, Verdict, read_verdict
from kernlane.report import write_report
from kernlane.run.run import hide_older_report
from kernlane.schedulers.fleet import Posting
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.stamped_files import DamagedFileError, check_out_folder, locked, resolved, write_record
from kernlane.util.subprocesses import ask, require
from kernlane.util.text import counted, say

_KERNLANE = [sys.executable, "-m", "kernlane"]
_SET_FOR_EACH_TASK = ("--shards", "--shard", "--out", "--durations", "--resume")
_GPU_OPTION = re.compile(r"--gres=.*gpu|--gpus|-G")
_LONGEST_PAUSE = 30  # Seconds between questions to a controller that others use too.
_PATIENCE = 600  # Seconds for a controller to come back.


class Submission:
    """One call of `kernlane slurm`, which owns its output folder until the merge has run.

    `submit` checks every target's request, replaces the folder's old results with markers that say
    "never started", and queues a job array for each column and one merge after them all. The object
    keeps no state of the jobs: it finds them in Slurm's queue, by the tag that ends their names.

    Each task gets `run_arguments`, and `parse_run` reads them as `kernlane run` will.
    """

    def __init__(
        self,
        out: Path,
        history: Path | None,
        run_arguments: Sequence[str],
        parse_run: Callable[[Sequence[str]], Options],
    ) -> None:
        self._out = resolved(out)
        self._logs = self._out / "slurm"
        self._history = history and resolved(history)
        self._run_arguments = list(run_arguments)
        self._parse_run = parse_run
        # It ends each job's name, so that a later submission finds the folder taken.
        self._tag = hashlib.sha256(os.fsencode(self._out)).hexdigest()[:8]
        self._check()

    def submit(self, postings: Sequence[Posting], *, wait: bool) -> int:
        """The exit code: with `wait` the verdict's, and otherwise 0 if Slurm took every job."""
        # A `--variant` among the run's arguments gives all of a target's postings one column.
        columns = {(request := self._request(posting)).column: (posting, request) for posting in postings}
        requests = dict(columns.values())
        with locked(self._logs):
            self._check_folder_is_free()
            write_report(Matrix((), ("the run was submitted to Slurm, and has not been merged",)), self._out)
            write_durations(self._history, self._logs / layout.DURATIONS)
            for posting, request in requests.items():
                self._mark_as_waiting(request, posting.shards, "never started in Slurm")
            arrays = [job for pair in requests.items() if (job := self._array(*pair))]
            merge = self._merge([request.column for request in requests.values()], arrays)
        if wait:
            self._wait_for(merge)
            return self._outcome(merge)
        return 0 if len(arrays) == len(requests) else Verdict.INCOMPLETE.exit_code

    def _check(self) -> None:
        check_out_folder(self._out)
        if self._history:
            check_out_folder(self._history, "--history")
        if "\\" in str(self._out):
            raise UsageError("Slurm drops a backslash from a log's path; pass another --out")
        for word in self._run_arguments[: [*self._run_arguments, "--"].index("--")]:
            if (flag := word.partition("=")[0]) in _SET_FOR_EACH_TASK:
                raise UsageError(f"kernlane slurm decides each task's {flag}; remove it from after --")

    def _request(self, posting: Posting) -> Request:
        """A mistake in the arguments shows now, and not after a night in the queue."""
        return make_request(self._parse_run([*_words_for(posting), *self._run_arguments]))

    def _check_folder_is_free(self) -> None:
        """An earlier submission's task could stand in for one of ours that is lost."""
        try:
            jobs = self._queued()
        except CannotRunError as error:
            hide_older_report(self._out, str(error))
            raise
        if jobs:
            raise CannotRunError(
                f"job {jobs[0]} has yet to write to {self._out}; wait, cancel it, or pass another --out"
            )

    def _array(self, posting: Posting, request: Request) -> str | None:
        """The job's id. A target that Slurm refuses is missing from the matrix, and the others still run."""
        column, pool, shards = request.column, posting.pool, posting.shards
        options = [*self._named(column, "%A_%a"), f"--array=1-{shards}", "--open-mode=append"]
        if posting.target.has_card and not any(map(_GPU_OPTION.match, pool.sbatch)):
            options.append(f"--gres=gpu:{pool.gpus}")
        files = [f"--durations={self._logs / layout.DURATIONS}", f"--out={self._out / column}"]
        start = shlex.join([*_KERNLANE, "run", *_words_for(posting), f"--shards={shards}", *files])
        # A requeued task that began afresh would forget the failures it had seen.
        task = '--shard="$SLURM_ARRAY_TASK_ID" ${SLURM_RESTART_COUNT:+--resume}'
        try:
            job = _sbatch([*options, *pool.sbatch], f"{start} {task} {shlex.join(self._run_arguments)}")
        except CannotRunError as error:
            self._mark_as_waiting(request, shards, f"was not submitted: {error}")
            say(f"{column}: {error}")
            return None
        say(f"{column}: {counted(shards, 'shard')} in job {job}")
        return job

    def _mark_as_waiting(self, request: Request, shards: int, fate: str) -> None:
        """Each task replaces its marker, so no older result can stand in for one that is lost."""
        folder = RunFolder(self._out / request.column, None)
        with locked(folder.path):
            folder.clear_old_results(0)
            folder.mark_planned()
            for number in range(1, shards + 1):
                marker = Unplanned(request.column, request.kind, f"shard {number} {fate}", number)
                write_record(RunFolder(folder.path, number).unplanned, marker)
            write_report(Matrix((), (f"{request.column} {fate}",)), folder.path)

    def _merge(self, columns: Sequence[str], arrays: Sequence[str]) -> str:
        words = [*(str(self._out / column) for column in columns), f"--expect={','.join(columns)}"]
        words += [f"--out={self._out}", *([f"--history={self._history}"] if self._history else [])]
        # `afterany`, or a red shard would leave the merge waiting for ever.
        after = [f"--dependency=afterany:{':'.join(arrays)}"] if arrays else []
        try:
            job = _sbatch([*self._named("matrix", "%j"), *after], shlex.join([*_KERNLANE, "matrix", *words]))
        except CannotRunError:
            if arrays:
                ask("scancel", *arrays)
            raise
        say(f"job {job} merges them into {self._out}")
        return job

    def _named(self, name: str, job_pattern: str) -> list[str]:
        logs = str(self._logs).replace("%", "%%")
        return [f"--job-name=kernlane-{name}-{self._tag}", f"--output={logs}/{name}-{job_pattern}.log"]

    def _queued(self) -> list[str]:
        # squeue's own variables would hide jobs, or show those that have ended.
        clean = ["env", *(f"--unset={name}" for name in os.environ if name.startswith("SQUEUE_"))]
        answer = ask(*clean, "squeue", "--all", "--me", "--noheader", "--format=%F %j")
        lines = require(answer, "Slurm does not answer", "run this on a login node").splitlines()
        return [line.split()[0] for line in lines if line.endswith(f"-{self._tag}")]

    def _wait_for(self, merge: str) -> None:
        started = answered = time.monotonic()
        while True:
            try:
                if merge not in self._queued():
                    return
                answered = time.monotonic()
            except CannotRunError:
                if time.monotonic() > answered + _PATIENCE:
                    raise
            time.sleep(min(_LONGEST_PAUSE, 1 + (time.monotonic() - started) / 20))

    def _outcome(self, merge: str) -> int:
        """From the report, since a job's exit code cannot tell a red run from a cancelled merge."""
        try:
            print((self._logs / f"matrix-{merge}.log").read_text(errors="replace"), end="")
            return read_verdict(self._out / layout.MATRIX_JSON).exit_code
        except (FileNotFoundError, DamagedFileError):
            raise CannotRunError(f"the merge did not run; see `kernlane matrix {self._out}`") from None


def _words_for(posting: Posting) -> list[str]:
    """These come before the user's arguments for `run`, which therefore win."""
    options = {"variant": posting.variant, "engine": posting.engine}
    return [posting.target.name, *(f"--{name}={value}" for name, value in options.items() if value)]


def _sbatch(options: Sequence[str], command: str) -> str:
    # With `exec`, Slurm's SIGTERM reaches kernlane itself, which then writes what it has.
    answer = ask("sbatch", "--parsable", *options, f"--wrap=exec {command}")
    if not answer.ok:
        raise CannotRunError(f"Slurm refused the job: {'; '.join(answer.text.splitlines())}")
    if not (job := answer.text.partition(";")[0]).isdecimal():
        raise CannotRunError(
            f"sbatch printed {answer.text!r} for a job id; remove the option that causes that"
        )
    return job
