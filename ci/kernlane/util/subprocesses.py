"""Call an outside program: for a short answer, or for long work that can be cancelled."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernlane.util.errors import CannotRunError
from kernlane.util.text import last_line


@dataclass(frozen=True)
class Answer:
    ok: bool
    text: str  # What it printed, or if it failed, its complaint.


def ask(*words: str, timeout: float | None = 60) -> Answer:
    try:
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except OSError as error:
        return Answer(False, f"{words[0]} cannot be started: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Answer(False, f"{words[0]} did not answer in {timeout} s")
    return Answer(True, done.stdout.strip()) if done.returncode == 0 else Answer(False, done.stderr.strip())


def require(answer: Answer, what: str, fix: str = "") -> str:
    if not answer.ok:
        raise CannotRunError("; ".join(filter(None, [f"{what}: {last_line(answer.text)}", fix])))
    return answer.text


def follow(
    words: Sequence[str],
    show: Callable[[str], str],
    cancelled: threading.Event,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Answer:
    """Pass each line of output to `show`, which returns it as shown. A cancel ends the process group."""
    process = subprocess.Popen(
        words,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    with process:
        threading.Thread(target=_end_on_cancel, args=(process, cancelled), daemon=True).start()
        lines = [show(line.rstrip()) for line in process.stdout or ()]
    if cancelled.is_set():
        raise CannotRunError(f"cancelled while {words[0]} was working")
    return Answer(process.returncode == 0, "\n".join(lines))


def _end_on_cancel(process: "subprocess.Popen[str]", cancelled: threading.Event) -> None:
    while process.returncode is None:
        if cancelled.wait(0.1):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            return
