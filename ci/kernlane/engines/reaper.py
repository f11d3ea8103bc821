"""Run a command, and leave none of its descendants behind: what `--init` does for a container.

Usage: python -m kernlane.engines.reaper COMMAND...

The command is stopped when our standard input closes, which also happens if the host is killed outright.
We are two processes, a parent and its child, so that either can clear up if the other is killed. We die
by a signal only if one of us was sent it, and otherwise pass on the command's exit code.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable

import psutil

from kernlane.engines.tether import run_tethered
from kernlane.util.masking import mask_after_kill

_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in the GPU driver may ignore even SIGKILL.
_PATIENCE_SECONDS = 20


def main(command: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _adopt_orphans()
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    else:
        os.setpgid(0, 0)  # One signal to a group must not reach us both.
        _adopt_orphans()
        code = run_tethered(command)
    _kill_all(_descendants)
    mask_after_kill()
    if code < 0:
        signal.raise_signal(-code)
    return code


def kill_session(leader: int) -> None:
    """For the host, once the reaper is dead: all that it started, bar the daemons."""

    def is_member(process: psutil.Process) -> bool:
        with contextlib.suppress(OSError, psutil.Error):
            return os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE
        return False

    def members_and_descendants() -> list[psutil.Process]:
        found = list(filter(is_member, psutil.process_iter()))
        for member in found[:]:
            with contextlib.suppress(psutil.Error):
                found += member.children(recursive=True)
        return found

    _kill_all(members_and_descendants)


def _adopt_orphans() -> None:
    """They now fall to us and not to init, so even a daemon stays among our descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (found := find()) and time.monotonic() < deadline:
        for process in found:  # Parents come first, so none gets to replace a killed child.
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(found, timeout=1)


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # There is nothing to flush, and two interpreters would take their time.
