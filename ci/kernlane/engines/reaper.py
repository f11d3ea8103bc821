"""Run a command, and leave none of its descendants behind: what `--init` does for a container.

Usage: python -m kernlane.engines.reaper COMMAND...

The command is stopped when our standard input closes, which also happens if the host is killed outright.
"""

import contextlib
import ctypes
import signal
import sys
import time

import psutil

from kernlane.engines.tether import run_tethered

_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in the GPU driver may ignore even SIGKILL.
_PATIENCE_SECONDS = 20


def main(command: list[str]) -> int:
    if sys.platform == "linux":
        # Orphans now fall to us and not to init, so even a daemon stays among our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return run_tethered(command)
    finally:
        _kill_descendants()


def _kill_descendants() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:  # Parents come first, so none gets to replace a killed child.
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
