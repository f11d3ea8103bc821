"""In the pytest that is one rank of a test: join the others, run that test, and tell the parent of it."""

import faulthandler
import io
import json
import os
import signal
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from kernlane.model.mix_ups import mix_up
from kernlane.testing.after_test import Aftermath, take_aftermath
from kernlane.testing.values import Values
from kernlane.util.stamped_files import read_record
from kernlane.util.typed_data import plain

# In the folder that the ranks of one test share.
ORDER, NEWS, STORE = "order.json", "news.jsonl", "store"
OUTPUT, STACK = "{}.log", "{}.stack"
DUMP_SIGNAL = signal.SIGUSR2


@dataclass(frozen=True)
class Order:
    test: str
    file: str
    digests: str
    backend: str


@dataclass(frozen=True)
class News:
    """A rank began the test, made a report, or ended the test."""

    rank: int
    report: dict[str, Any] | None = None
    aftermath: Aftermath | None = None


class Rank:
    """A pytest plugin. The variables that torchrun would set say which rank this is."""

    def __init__(self, config: pytest.Config, folder: Path, values: Values) -> None:
        self._config = config
        self._folder = folder
        self._values = values
        self._order = read_record(folder / ORDER, Order)
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._news = io.FileIO(folder / NEWS, "a")
        self._to_json = json.JSONEncoder().encode  # The test may mock `json`.
        faulthandler.register(DUMP_SIGNAL, io.FileIO(folder / STACK.format(self._rank), "w"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._config.args = [self._order.file]
        self._join_the_others()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        found = {item.nodeid: self._values.digests(item) for item in items}
        yield
        if complaint := mix_up({self._order.test: self._order.digests}, found):
            raise pytest.UsageError(complaint)
        items[:] = [item for item in items if item.nodeid == self._order.test][:1]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._send(News(self._rank))
        outcome = yield
        self._send(News(self._rank, aftermath=take_aftermath()))
        return outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            self._send(News(self._rank, report=data))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            print(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str]:
        return report.outcome, "", ""

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        import torch.distributed as dist

        if dist.is_initialized():
            dist.destroy_process_group()

    def _send(self, news: News) -> None:
        self._news.write(f"{self._to_json(plain(news))}\n".encode())

    def _join_the_others(self) -> None:
        import torch
        import torch.distributed as dist

        if dist.is_initialized():
            return  # By a conftest.py.
        if self._order.backend == "nccl":
            torch.cuda.set_device(self._rank)
        start = dist.init_process_group
        store = (self._folder / STORE).as_uri()  # This leaves MASTER_PORT free for the test.
        start(self._order.backend, store, rank=self._rank, world_size=self._size)
        dist.barrier(device_ids=[self._rank] if self._order.backend == "nccl" else None)
        ours = dist.group.WORLD

        def start_instead(*args: Any, **kwargs: Any) -> None:
            """A test that was written for torchrun starts the group itself."""
            if dist.group.WORLD is ours:
                dist.destroy_process_group()
            start(*args, **kwargs)

        dist.init_process_group = start_instead
