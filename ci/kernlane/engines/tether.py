"""Run a command until it ends or our standard input closes, as it does if the host is killed outright.

Usage: python -m kernlane.engines.tether LOG COMMAND...

This is a container's main process, so when it ends, the container and all in it end too.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

from kernlane.util.masking import mask_after_kill


def run_tethered(command: list[str]) -> int:
    """The exit code, which is 128 + N after signal N."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    while (code := child.poll()) is None:
        if select.select([sys.stdin], [], [], 0.02)[0]:
            with contextlib.suppress(OSError):  # It may have left its group.
                os.killpg(child.pid, signal.SIGKILL)
            return 128 + signal.SIGKILL
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    # Output that went by way of the engine would reach the log late, under the next test's name.
    log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    exit_code = run_tethered(sys.argv[2:])
    mask_after_kill()
    sys.exit(exit_code)
