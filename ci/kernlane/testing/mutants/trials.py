"""Keep pytest warm, and fork it for each trial that the host asks for. No trial can then harm another.

For the interpreter it forks once the tests are collected. CUDA does not survive a fork, and a conftest.py may
start it. So for a card it forks before those, with torch and Triton imported, and each trial collects.
"""

import contextlib
import gc
import importlib
import os
import signal
import time
from collections.abc import Generator
from pathlib import Path

import pytest

from kernlane.contract import layout
from kernlane.contract.messages import Exited, Job, encode
from kernlane.contract.mutants import Ending, Trial
from kernlane.model.results import file_of
from kernlane.testing.channel import CHANNEL
from kernlane.testing.mutants.patched_source import PatchedSource, is_compile_error
from kernlane.testing.streams import flush
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import read_record
from kernlane.util.typed_data import parse

_POLL_SECONDS = 0.02
_LIBRARIES = ("torch", "triton", "triton.language")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    arguments = early_config.known_args_namespace
    if arguments.kernlane_rank:
        return
    early_config.pluginmanager.register(
        trials := Trials(arguments.kernlane_job.parent, early_config.rootpath)
    )
    if read_record(arguments.kernlane_job, Job).gpus:
        for name in _LIBRARIES:
            importlib.import_module(name)
        trials.fork()


class Trials:
    """`fork` returns only in a trial's process, which runs its tests and exits with an `Ending`.

    That process reports each test as any other does. Its parent reports its exit, and waits for the next.
    """

    def __init__(self, folder: Path, root: Path) -> None:
        self._folder, self._root = folder, root
        self._trial: Trial | None = None
        self._source: PatchedSource | None = None
        self._failure = Ending.FAILED

    def fork(self) -> Trial:
        if self._trial is None:
            self._trial = _fork_for_each_trial(self._folder)
            if self._trial.patch:
                self._source = PatchedSource(self._root, self._trial.patch)
        return self._trial

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not (self._trial and isinstance(collector, pytest.File)):
            return None
        is_needed = collector.nodeid in map(file_of, self._trial.tests)
        return None if is_needed else pytest.CollectReport(collector.nodeid, "passed", None, [])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        trial = self.fork()
        session.config.stash[CHANNEL].forks = 0
        by_id = {item.nodeid: item for item in session.items}
        items = [by_id[test] for test in trial.tests]
        for item, following, limit in zip(items, [*items[1:], None], trial.processor_seconds, strict=True):
            # Unlike the clock, this does not run out because the machine is busy.
            signal.setitimer(signal.ITIMER_PROF, limit)
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if session.testsfailed:
                _exit(self._failure)
        _exit(Ending.PATCH_UNUSED if self._source and not self._source.was_read else Ending.PASSED)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.excinfo and is_compile_error(call.excinfo.value):
            self._failure = Ending.DOES_NOT_COMPILE
        return report


def _fork_for_each_trial(folder: Path) -> Trial:
    trials, events = Journal(folder / layout.TRIALS), Journal(folder / layout.EVENTS)
    gc.freeze()  # Or each child's collector would copy all the pages that they share.
    while True:
        for record in filter(lambda record: "tests" in record, trials.read_new()):
            flush()
            if not (child := os.fork()):
                os.setpgid(0, 0)
                return parse(Trial, record, layout.TRIALS)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)  # Whatever its tests started.
            events.append(encode(Exited(layout.MAIN, code, finished=code in list(Ending))))
        time.sleep(_POLL_SECONDS)


def _exit(ending: Ending) -> None:
    flush()
    os._exit(ending)
