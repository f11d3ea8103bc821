"""What scripts and ranks have in common: they are tests that run in child processes of a worker."""

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass

import pytest

from kernlane.model.results import State
from kernlane.testing.after_test import Aftermath

# How long a child that timed out gets to print its stack.
DUMP_SECONDS = 2


@dataclass(frozen=True)
class ChildOutcome:
    """What pytest's reports cannot say."""

    state: State  # The test's is this, or worse.
    aftermath: Aftermath
    output: str = ""  # In place of the log's excerpt.


CHILD_OUTCOME = pytest.StashKey[ChildOutcome]()


def end_group(child: "subprocess.Popen[bytes]") -> None:
    """Kill a child that leads a process group, with whatever it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
