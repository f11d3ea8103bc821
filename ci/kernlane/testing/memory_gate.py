"""Let large tests share a card without overfilling it: each waits until its memory is free."""

import fcntl
import math
import os
import time
from collections.abc import Generator
from pathlib import Path

import pytest

from kernlane.contract import layout
from kernlane.contract.allotment import is_large
from kernlane.contract.messages import Job
from kernlane.model.hardware import GIB


class MemoryGate:
    """Each GiB is a lock on one byte of a file, so a worker that crashes gives its share back."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._total = job.shared_gib
        self._needs = {case.id: math.ceil(case.gpu_bytes / GIB) for case in job.cases or () if is_large(case)}
        self._handle = os.open(folder.parent / layout.MEMORY_LOCK, os.O_RDWR)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if item.nodeid not in self._needs:
            return (yield)
        self._reserve(min(self._needs[item.nodeid], self._total))
        try:
            return (yield)
        finally:
            fcntl.lockf(self._handle, fcntl.LOCK_UN)

    def _reserve(self, gib: int) -> None:
        # One worker gathers at a time, or two could each hold half of what the other waits for.
        turn = self._total
        fcntl.lockf(self._handle, fcntl.LOCK_EX, 1, turn)
        held: set[int] = set()
        while len(held) < gib:
            for byte in range(self._total):
                if len(held) < gib and self._try_lock(byte):
                    held.add(byte)
            if len(held) < gib:
                time.sleep(0.02)
        fcntl.lockf(self._handle, fcntl.LOCK_UN, 1, turn)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
