"""The pytest plugin. In a run that did not ask for it, it only provides its markers and `bench`."""

import os
import signal
from collections.abc import Generator
from pathlib import Path

import pytest

from kernlane.config.settings import load_project
from kernlane.contract.layout import MAIN
from kernlane.contract.messages import COMPILE_JOB, Job
from kernlane.testing import gpu, stand_in
from kernlane.testing.bench import BenchFixture
from kernlane.testing.bounds.plugin import ALLOW_RACES, BoundsCheck
from kernlane.testing.broken_conftests import postpone_failure
from kernlane.testing.build_locks import guard_extension_builds
from kernlane.testing.channel import CHANNEL, Channel
from kernlane.testing.collection import Lister, Selector
from kernlane.testing.compile_only import CompileOnly
from kernlane.testing.controller import Controller
from kernlane.testing.memory_gate import MemoryGate
from kernlane.testing.own_source import OwnSource
from kernlane.testing.rank import Rank
from kernlane.testing.ranks import Ranks
from kernlane.testing.recorder import Recorder
from kernlane.testing.remarks import Remarks
from kernlane.testing.requires import MARKER, Requirements
from kernlane.testing.seeding import Conditions
from kernlane.testing.shared_fixtures import SharedFixtures
from kernlane.testing.values import Values
from kernlane.testing.worker import Worker, watch_exit
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import read_record


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernlane")
    group.addoption(
        "--kernlane", action="store_true", help="seed each test, and apply nan_fill, as a run does"
    )
    group.addoption("--kernlane-bounds", action="store_true", help="check kernels as --sanitize bounds does")
    group.addoption("--kernlane-job", type=Path, metavar="FILE", help="internal: passed by `kernlane run`")
    group.addoption("--kernlane-rank", type=Path, metavar="DIR", help="internal: passed to a test's ranks")
    # This is the first hook of all: other plugins and conftests may ask about the card as they are imported.
    if (job_file := os.environ.get(COMPILE_JOB)) and (target := read_record(Path(job_file), Job).compile_for):
        stand_in.install(target)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    if not getattr(early_config.known_args_namespace, "kernlane_job", None):
        return (yield)
    guard_extension_builds()
    try:
        return (yield)
    except Exception as failure:
        postpone_failure(early_config, failure)
        return []


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    return (yield from watch_exit(config))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", MARKER)
    config.addinivalue_line("markers", ALLOW_RACES)
    config.addinivalue_line("markers", "timeout(seconds): raise this test's limit under `kernlane run`")
    job_file = config.getoption("kernlane_job")
    job, values = job_file and read_record(job_file, Job), Values()
    plugins = _for_job(config, job, job_file.parent, values) if job else _for_plain_pytest(config)
    if folder := config.getoption("kernlane_rank"):
        plugins += [Remarks(), Rank(config, folder, values)]
    elif not job:
        plugins.append(Ranks(gpu.visible_gpus, values, None))
    if config.getoption("kernlane_bounds") or (job and job.check_bounds):
        plugins.append(BoundsCheck())
    if not job:
        plugins.append(BenchFixture(None))
    for plugin in plugins:
        config.pluginmanager.register(plugin)


def _for_plain_pytest(config: pytest.Config) -> list[object]:
    if not config.getoption("kernlane"):
        return [Requirements(gpu.visible_gpus, strict=False)]
    try:
        settings = load_project(config.rootpath).settings
        seed = int(os.environ.get("KERNLANE_SEED") or 0)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    except ValueError:
        raise pytest.UsageError("KERNLANE_SEED must be a whole number") from None
    return [Requirements(gpu.visible_gpus, strict=True), Conditions(seed, nan_fill=settings.nan_fill)]


def _for_job(config: pytest.Config, job: Job, folder: Path, values: Values) -> list[object]:
    plugins = [
        values,
        Requirements(lambda: job.gpus, strict=True),
        Conditions(job.seed, nan_fill=job.nan_fill),
        BenchFixture(job),
    ]
    if config.getoption("kernlane_rank"):
        return plugins
    worker = getattr(config, "workerinput", {}).get("workerid", MAIN)
    channel = config.stash[CHANNEL] = Channel(folder, worker)
    is_controller = worker == MAIN and job.cases is not None and config.getoption("numprocesses")
    if is_controller or job.cases is None:
        # pytest would wind down and blame a test. Dying of it tells the host that it came from outside.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if is_controller:
        return [Controller(job, channel)]
    channel.capture_output()
    plugins.append(selector := Selector(job, channel, values))
    if job.cases is None:
        return [*plugins, Lister(job, channel, selector)]
    plugins += [Remarks(), SharedFixtures(channel), Recorder(job, channel)]
    if worker != MAIN:
        plugins.append(Worker(channel))
    if job.checkout:
        plugins.append(OwnSource(Path(job.checkout)))
    if job.shared_gib:
        # Registered after the recorder, it wraps it, so that waiting does not count against the timeout.
        plugins.append(MemoryGate(job, folder))
    if job.compile_for:
        plugins.append(CompileOnly())
    else:
        plugins.append(Ranks(lambda: job.gpus, values, job))
    return plugins
