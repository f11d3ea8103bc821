"""Start the ranks of one test, follow them, and name the one that went wrong."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from kernlane.model.results import State
from kernlane.testing import rank as files
from kernlane.testing.after_test import Aftermath
from kernlane.testing.children import DUMP_SECONDS, end_group
from kernlane.testing.rank import News, Order
from kernlane.util.jsonl import Journal
from kernlane.util.stamped_files import write_record
from kernlane.util.text import describe_exit, last_error, last_line, tail
from kernlane.util.typed_data import parse

_POLL_SECONDS = 0.02
# A rank that dies closes its sockets a moment before it can be seen to have died.
_SETTLE_SECONDS = 0.3
_QUIET = ("--capture=no", "--no-header", "--no-summary", "--verbosity=-2", "--junitxml=")


@dataclass(frozen=True)
class Fault:
    """Something that went wrong with a rank, and of which its pytest made no report."""

    state: State
    message: str


class Team:
    """The processes of one test. `run` is called once, and leaves none of them alive.

    The ranks append their news to one file, so its order shows which of them failed first. The others
    then usually fail too, for having lost their peer.
    """

    def __init__(self, config: pytest.Config, folder: Path, size: int) -> None:
        self._config = config
        self._folder = folder
        self._news = Journal(folder / files.NEWS)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._began: set[int] = set()
        self.logs = [folder / files.OUTPUT.format(rank) for rank in range(size)]
        self.reports: list[tuple[int, pytest.TestReport]] = []  # With their ranks, as they came.
        self.aftermaths: dict[int, Aftermath] = {}  # Of the ranks that ended the test.

    def run(self, order: Order, startup_limit: float, limit: float) -> Fault | None:
        write_record(self._folder / files.ORDER, order)
        self._news.start()
        try:
            port = _free_port()
            for rank in range(len(self.logs)):
                self._processes.append(self._start(rank, port))
            return self._follow(startup_limit, limit)
        finally:
            for process in self._processes:
                end_group(process)

    def _start(self, rank: int, port: int) -> "subprocess.Popen[bytes]":
        size, given = len(self.logs), self._config.invocation_params
        torchrun = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        torchrun |= {"MASTER_PORT": port}
        # A container with no network has no other interface.
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
        env |= {name: str(value) for name, value in torchrun.items()}
        env |= {"MASTER_ADDR": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
        ours = [*_QUIET, f"--kernlane-rank={self._folder}", f"--basetemp={self._folder / str(rank)}"]
        if hasattr(self._config.option, "numprocesses"):
            ours += ["-n0", "--dist=no"]
        with self.logs[rank].open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "pytest", *given.args, *ours],
                cwd=given.dir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def _follow(self, startup_limit: float, limit: float) -> Fault | None:
        """The test's own time runs from when every rank has begun it, until every rank has ended it."""
        limits = {"starting": startup_limit, "running": limit, "exiting": startup_limit}
        stage, since = "starting", time.monotonic()
        while True:
            stopping = bool(self._ranks_that_failed())
            time.sleep(_SETTLE_SECONDS if stopping else _POLL_SECONDS)
            codes = [process.poll() for process in self._processes]
            self._read_news()
            if fault := self._death(codes):
                return fault
            if stopping or None not in codes:
                return None
            if stage != self._stage():
                stage, since = self._stage(), time.monotonic()
            if time.monotonic() > since + limits[stage] and not self._ranks_that_failed():
                alive = [rank for rank, code in enumerate(codes) if code is None]
                unfinished = [rank for rank in alive if rank not in self.aftermaths]
                return self._hang(unfinished or alive, f"{stage} after {limits[stage]:g}")

    def _stage(self) -> str:
        if len(self._began) < len(self.logs):
            return "starting"
        return "running" if len(self.aftermaths) < len(self.logs) else "exiting"

    def _read_news(self) -> None:
        for record in self._news.read_new():
            if "rank" not in record:
                continue
            news = parse(News, record, files.NEWS)
            self._began.add(news.rank)
            if news.aftermath:
                self.aftermaths[news.rank] = news.aftermath
            if news.report:
                hook = self._config.hook.pytest_report_from_serializable
                self.reports.append((news.rank, hook(config=self._config, data=news.report)))

    def _ranks_that_failed(self) -> set[int]:
        """An expected failure leaves the other ranks waiting too."""
        return {rank for rank, report in self.reports if report.failed or hasattr(report, "wasxfail")}

    def _death(self, codes: Sequence[int | None]) -> Fault | None:
        for rank, code in enumerate(codes):
            if code is None or rank in self._ranks_that_failed() or (code == 0 and rank in self.aftermaths):
                continue
            message = f"rank {rank} {describe_exit(code)}"
            if rank in self._began or code < 0:
                return Fault(State.CRASHED, message + " at interpreter exit" * (rank in self.aftermaths))
            output = tail(self.logs[rank])
            return Fault(State.ERROR, f"{message} before the test: {last_error(output) or last_line(output)}")
        return None

    def _hang(self, running: Sequence[int], what: str) -> Fault:
        dumps = {rank: self._folder / files.STACK.format(rank) for rank in running}
        for rank in running:
            self._processes[rank].send_signal(files.DUMP_SIGNAL)
        time.sleep(DUMP_SECONDS / 2)
        stacks = {rank: tail(dump) if dump.exists() else "" for rank, dump in dumps.items()}
        waiting = [rank for rank in running if _waits_for_others(stacks[rank])]
        stuck = [rank for rank in running if rank not in waiting]
        headline = f"{_named(stuck or waiting)}: still {what} s"
        if waiting:
            headline += f", with {_named(waiting)} waiting in torch.distributed"
        parts = [f"rank {rank}:\n{stacks[rank]}" for rank in (*stuck, *waiting)]
        return Fault(State.TIMEOUT, "\n\n".join([headline, *parts]))


def _waits_for_others(dump: str) -> bool:
    """Whether the main thread, which faulthandler prints last, stands in torch.distributed."""
    innermost = dump.rpartition("(most recent call first):\n")[2].partition("\n")[0]
    return "/torch/distributed/" in innermost


def _named(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
