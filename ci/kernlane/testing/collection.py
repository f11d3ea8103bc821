"""Choose which files to import and which tests to keep, and list them for the host's plan."""

import os
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from kernlane.contract import layout
from kernlane.contract.allotment import queue_order
from kernlane.contract.messages import Collected, Job, Refused
from kernlane.contract.registration import Registration, read_registrations
from kernlane.model.hardware import GIB
from kernlane.model.mix_ups import digests_of, mix_up
from kernlane.model.plan import Case
from kernlane.model.results import Result, State, file_of
from kernlane.testing import internals
from kernlane.testing.broken_conftests import stand_in
from kernlane.testing.channel import Channel
from kernlane.testing.fixture_search import candidates_in
from kernlane.testing.groups import find_groups
from kernlane.testing.outcome import message_of, state_of
from kernlane.testing.parameters import parameters_of
from kernlane.testing.requires import needs_of
from kernlane.testing.script_item import ScriptItem
from kernlane.testing.values import Values
from kernlane.util.errors import UsageError
from kernlane.util.garbage import rarely_collected

_TEST_SECONDS = 1.0
_SCRIPT_SECONDS = 10.0


class Selector:
    """Imports only the files that run here, and tells the host which one it is importing.

    While the host plans, it gathers the files' `registrations` and `stages` for the `Lister`. Once there is
    a plan, it keeps only the job's cases, and puts them in order.
    """

    def __init__(self, job: Job, channel: Channel, values: Values) -> None:
        self._job = job
        self._channel = channel
        self.values = values
        self._files = None if job.cases is None else {file_of(case.id) for case in job.cases}
        self.registrations: dict[str, Registration] = {}
        self.stages: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """Drop each `file::test` whose file will not be imported, or pytest would stop at "not found"."""
        config = session.config
        paths = [] if self._job.scripts_only else [stand_in(config, path) for path in config.args]
        config.args = [path for path in paths if "::" not in path or self._wanted(file_of(path))]

    @pytest.hookimpl(wrapper=True, specname="pytest_collection")
    def pytest_collect_quickly(self) -> Generator[None, object, object]:
        internals.list_fixture_candidates_with(candidates_in)
        with rarely_collected():
            return (yield)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Stay out of the run's own folders, but not out of `--out`, which may be the project itself."""
        in_run_folder = collection_path.parent == self._channel.folder.parents[1]
        has_our_name = layout.SETUP.matches(collection_path) or layout.SHARD.matches(collection_path)
        return (in_run_folder and has_our_name) or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if isinstance(collector, pytest.File):
            admitted = self._admit(collector.nodeid, collector.path)
        else:
            admitted = collector.nodeid not in self._job.excluded
        return None if admitted else pytest.CollectReport(collector.nodeid, "passed", None, [])

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_make_collect_report")
    def pytest_watch_import(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if isinstance(collector, pytest.Session):
            return (yield)
        # A class that crashes or hangs has been found while planning, and there can be thousands.
        is_watched = self._job.cases is None or not isinstance(collector, pytest.Class)
        if is_watched:
            self._channel.begin(collector.nodeid, self._job.startup_timeout)
        report = yield
        result = None
        if not report.passed:
            state, output = state_of(report), self._channel.output()
            self._channel.write(report.longreprtext)
            result = Result(
                report.nodeid, state, 0, message_of(report), output, undeclared_skip=report.skipped
            )
        if is_watched or result:
            self._channel.end(result)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        scripts = [path for path in self._job.scripts if self._admit(path, session.config.rootpath / path)]
        # Before other plugins, so that `-k` sees the scripts too.
        items[:0] = [ScriptItem.at(session, path, self._job, self._channel.folder) for path in scripts]
        if self._job.cases is not None:
            self._check_parameters(self._job.cases, items)
        yield
        if self._job.cases is not None:
            by_id = {item.nodeid: item for item in items}
            planned = {case.id: case for case in self._job.cases}
            order = planned if self._job.in_order else by_id
            cases = [planned[test] for test in order if test in planned and test in by_id]
            items[:] = [by_id[case.id] for case in queue_order(cases, self._job.workers)]

    def _check_parameters(self, cases: Sequence[Case], items: Sequence[pytest.Item]) -> None:
        found = {item.nodeid: self.values.digests(item) for item in items}
        if complaint := mix_up(digests_of(cases), found):
            self._channel.send(Refused(complaint))
            raise pytest.UsageError(complaint)

    def _wanted(self, file: str) -> bool:
        return file not in self._job.excluded and (self._files is None or file in self._files)

    def _admit(self, file: str, path: Path) -> bool:
        is_planning = self._files is None and not self._job.compile_for
        return (not is_planning or self._is_registered_here(file, path)) and self._wanted(file)

    def _is_registered_here(self, file: str, path: Path) -> bool:
        runner = self._job.runner
        if not (registrations := read_registrations(path, runner)):
            return True
        self.stages.update(stage for registration in registrations for stage in registration.stages)
        staged = [registration for registration in registrations if runner.in_stage(registration)]
        if usable := [registration for registration in staged if not runner.objection(registration)]:
            self.registrations[file] = usable[0]
        elif staged:
            reasons = dict.fromkeys(str(runner.objection(registration)) for registration in staged)
            self._channel.end(Result(file, State.SKIPPED, message="; ".join(reasons)))
        return bool(usable)


class Lister:
    """Sends the collected cases to the host."""

    def __init__(self, job: Job, channel: Channel, selector: Selector) -> None:
        self._job = job
        self._channel = channel
        self._selector = selector

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            outcome = yield
            items = _by_unique_id(session.items)
            sizes = Counter(map(file_of, items))
            groups = find_groups(items.values(), by_file=self._job.isolate == "file")
            cases = tuple(
                self._case(item, sizes[file_of(test)], groups.get(test, "")) for test, item in items.items()
            )
        except (UsageError, pytest.UsageError) as error:
            message = str(error.args[0])
            self._channel.send(Refused(message))
            raise pytest.UsageError(message) from None
        self._channel.send(Collected(cases, tuple(sorted(self._selector.stages))))
        return outcome

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        # A crash or hang at interpreter exit is for the shards to report, and once is enough.
        self._channel.write("")
        os._exit(0)

    def _case(self, item: pytest.Item, cases_in_file: int, group: str) -> Case:
        seconds = _SCRIPT_SECONDS if isinstance(item, ScriptItem) else _TEST_SECONDS
        gpus = 1
        if registration := self._selector.registrations.get(file_of(item.nodeid)):
            seconds, gpus = registration.est_time / cases_in_file, registration.gpus
        needs = [need for need in needs_of(item, strict=True) if not need.unmet(self._job.gpus)]
        return Case(
            item.nodeid,
            seconds,
            gpus=max([gpus, *(need.cards for need in needs if self._job.gpus)]),
            gpu_bytes=int(max((need.memory_gib for need in needs), default=0) * GIB),
            parameters=parameters_of(item),
            digests=self._selector.values.digests(item),
            group=group,
        )


def _by_unique_id(items: Sequence[pytest.Item]) -> dict[str, pytest.Item]:
    """Results are keyed by id, so one test could hide another. A test that was only named twice is fine."""
    by_id: dict[str, pytest.Item] = {}
    for item in items:
        if _origin(by_id.setdefault(item.nodeid, item)) != _origin(item):
            raise UsageError(f"two different tests have the id {item.nodeid}; give them distinct ids")
    return by_id


def _origin(item: pytest.Item) -> tuple[Path, dict[str, int]]:
    return item.path, item.callspec.indices if hasattr(item, "callspec") else {}
