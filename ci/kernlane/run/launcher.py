"""Start the test side in an engine: to probe, to collect, or to run cases."""

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.config.request import Kind, Selection
from kernlane.config.world import World
from kernlane.contract import layout, sanitizer
from kernlane.contract.allotment import Lane
from kernlane.contract.layout import remove_ours
from kernlane.contract.messages import COMPILE_JOB, Collected, Environment, Job
from kernlane.engines.base import Command, Engine, Process
from kernlane.engines.masked import masking_logs, masking_results, refuse_secret_ids
from kernlane.model.hardware import Gpu, usable_together
from kernlane.model.plan import Case
from kernlane.model.results import COLLECTION, Result, worst_by_id
from kernlane.run.attempt import POLL_SECONDS, Attempt
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.jsonl import Journal
from kernlane.util.masking import Mask
from kernlane.util.stamped_files import read_record, start_log
from kernlane.util.text import first_line, last_error, last_line, tail

_NO_XDIST = ("-n0", "--dist=no")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Launcher:
    engine: Engine
    root: Path
    kind: Kind
    selection: Selection
    job: Job
    cancelled: threading.Event
    world: World
    traced: bool = False  # Record what each test depends on.

    def probe(self, folder: Path) -> Environment:
        log, output = folder / layout.PROBE_LOG, folder / layout.PROBE
        start_log(log)
        remove_ours(output)
        arguments = ("-m", "kernlane.testing.probe", str(output), *(["--gpus"] if self.job.gpus else []))
        # Under the sanitizer too, so that one which is absent or cannot use this card stops the run here.
        prefix = sanitizer.command(self.job.sanitize) if self.job.sanitize else ()
        self._wait_for(
            Command(arguments, self.root, log, folder, self._env(), self.job.gpus, prefix, self.world)
        )
        if not output.exists():
            why = sanitizer.findings(tail(log)) or last_error(tail(log)) or _last_words(log)
            raise CannotRunError(f"the test environment does not work: {first_line(why)}; see {log}")
        environment = read_record(output, Environment)
        if prefix and environment.gpus is not None and (complaint := sanitizer.findings(tail(log))):
            raise CannotRunError(f"{prefix[0]} does not work here: {first_line(complaint)}; see {log}")
        return environment

    def collect(self, folder: Path) -> tuple[Collected, list[Result]]:
        """The cases, and the files that are skipped or broken. A file that kills pytest is left out."""
        for old in folder.glob(layout.COLLECT.glob):
            remove_ours(old)
        settled: dict[str, Result] = {}
        forgiven = False
        for number in itertools.count(1):
            found: list[Result] = []
            job = replace(self.job, excluded=tuple(settled), gpus=usable_together(self.job.gpus))
            attempt = Attempt(
                folder / layout.COLLECT.name(number),
                job,
                masking_results(found.append, self.world),
                solo=True,
            )
            command = self._pytest(attempt, ["--collect-only", *_NO_XDIST], job.gpus, threads=1)
            self._supervise(attempt, command)
            self._stop_if_cancelled()
            if attempt.halt_reason:
                raise CannotRunError(f"{attempt.halt_reason} before the tests were listed")
            if attempt.was_signalled and not forgiven:
                forgiven = True  # The file that was being imported is at fault only if it happens again.
                continue
            _refuse_bad_arguments(attempt.log)
            news = {key: result for key, result in worst_by_id(found).items() if key not in settled}
            settled |= news
            if attempt.refusal and not news:
                raise UsageError(Mask(self.world.secrets).text(attempt.refusal))
            if attempt.collected or not news or COLLECTION in news:
                break
        collected = attempt.collected or Collected((), ())
        refuse_secret_ids([*settled, *(case.id for case in collected.cases)], self.world)
        return collected, list(settled.values())

    def run(
        self, folder: Path, cases: Sequence[Case], lane: Lane, workers: int, report: Callable[[Result], None]
    ) -> Attempt:
        """Run the cases in that many xdist workers, or if the job is solo, in one plain process."""
        job = replace(self.job, cases=tuple(cases), workers=workers)
        job = replace(job, gpus=lane.gpus, shared_gib=lane.shared_gib)
        attempt = Attempt(folder, job, masking_results(report, self.world), solo=job.solo)
        if job.solo:
            options = [*_NO_XDIST, "--continue-on-collection-errors"]
        else:
            # Work stealing keeps neighbours, which share kernels, together, and runs a crash only once.
            options = [f"-n{workers}", "--dist=worksteal", f"--max-worker-restart={len(cases)}"]
        if self.traced:
            Journal(folder / layout.TRACES).start()
            options += ["-p", "kernlane.testing.tracing.plugin"]
        command = self._pytest(attempt, options, lane.gpus, lane.threads)
        if job.sanitize:
            env = {**command.env, **sanitizer.ENVIRONMENT}
            command = replace(command, env=env, prefix=sanitizer.command(job.sanitize))
        self._supervise(attempt, command)
        return attempt

    @contextlib.contextmanager
    def serving(
        self, folder: Path, cases: Sequence[Case], gpus: tuple[Gpu, ...], plugin: str
    ) -> Iterator[Process]:
        """One plain pytest, whose `plugin` decides when the cases run. The caller reads its events."""
        attempt = Attempt(folder, replace(self.job, cases=tuple(cases), gpus=gpus), lambda _: None, solo=True)
        with masking_logs(self._pytest(attempt, [*_NO_XDIST, "-p", plugin], gpus, threads=1)) as masked:
            process = self.engine.start(masked)
            try:
                yield process
            finally:
                process.stop()

    def shell(self, folder: Path) -> int:
        return self.engine.shell(
            Command((), self.root, folder / "shell.log", folder, self._env(), self.job.gpus, world=self.world)
        )

    def _pytest(self, attempt: Attempt, options: list[str], gpus: tuple[Gpu, ...], threads: int) -> Command:
        ours = ["-p", "kernlane.testing.plugin", f"--kernlane-job={attempt.folder / layout.JOB}"]
        ours += [f"--rootdir={self.root}", "--capture=no", "--color=no", "--verbosity=-2", *options]
        # A file named in `addopts` would hold one attempt's results, and change the source between shards.
        start = ("-m", "pytest", "--junitxml=")
        # Ours come last, to win over the user's and the project's.
        arguments = (*start, *self.selection.paths, *self.selection.pytest_args, *ours)
        env = self._env(threads)
        if self.job.compile_for:
            env[COMPILE_JOB] = str(attempt.folder / layout.JOB)
        return Command(arguments, self.root, attempt.log, attempt.folder.parent, env, gpus, world=self.world)

    def _supervise(self, attempt: Attempt, command: Command) -> None:
        with masking_logs(command) as masked:
            attempt.supervise(self.engine.start(masked), self.cancelled)

    def _wait_for(self, command: Command) -> None:
        with masking_logs(command) as masked:
            process = self.engine.start(masked)
            deadline = time.monotonic() + self.job.startup_timeout
            try:
                while process.poll() is None and time.monotonic() < deadline:
                    self.cancelled.wait(POLL_SECONDS)
                    self._stop_if_cancelled()
            finally:
                process.stop()

    def _env(self, threads: int = 1) -> dict[str, str]:
        return {name: os.environ.get(name, str(threads)) for name in _THREAD_VARIABLES} | {
            "KERNLANE_TARGET": self.job.runner.target,
            "KERNLANE_SEED": str(self.job.seed),
            # Set either way: an inherited 1 would pass a GPU run without launching a kernel.
            "TRITON_INTERPRET": "1" if self.kind is Kind.CPU else "0",
            "PYTHONHASHSEED": str(self.job.seed),  # Tests parametrized over a set keep their order.
            "PYTHONUNBUFFERED": "1",
            **self.world.env,
        }

    def _stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CannotRunError("the run was cancelled before any test started")


def _last_words(log: Path) -> str:
    """An engine that cannot start a container says why on its last line."""
    return last_line(tail(log).partition("\n")[2]) or "it did not finish"


def _refuse_bad_arguments(log: Path) -> None:
    """pytest rejects its arguments before it starts any plugin, so only the log can tell."""
    if complaint := re.search(r"^ERROR: usage: .*?: error: ([^\n]*)", tail(log), re.MULTILINE | re.DOTALL):
        raise UsageError(f"pytest says: {complaint[1]}; check the arguments after --")
