"""One warm pytest, seen from the host."""

import threading
from dataclasses import dataclass
from pathlib import Path

from kernlane.config.world import World
from kernlane.contract import layout
from kernlane.contract.messages import Began, Ended, Exited, decode
from kernlane.contract.mutants import Ending, Trial
from kernlane.engines.base import Process
from kernlane.util.errors import CannotRunError
from kernlane.util.jsonl import Journal
from kernlane.util.masking import Mask
from kernlane.util.text import describe_exit, fatal_signal, first_line
from kernlane.util.typed_data import plain

_POLL_SECONDS = 0.02
_CODE_OF_A_TIMEOUT = 1  # faulthandler's.


@dataclass(frozen=True)
class Report:
    ending: Ending  # A crash or a hang is a failure.
    tests_run: int  # If one failed, it is the last of them.
    message: str = ""


class Worker:
    """Used by one thread. `testing/mutants/trials.py` is the other end."""

    def __init__(self, folder: Path, process: Process, world: World, cancelled: threading.Event) -> None:
        self._log = layout.log_path(folder, layout.MAIN)
        self._trials, self._events = Journal(folder / layout.TRIALS), Journal(folder / layout.EVENTS)
        self._process = process
        self._mask = Mask(world.secrets)
        self._cancelled = cancelled

    def run(self, trial: Trial) -> Report:
        self._trials.append(plain(trial))
        begun, message = 0, ""
        while not self._cancelled.wait(_POLL_SECONDS):
            for event in decode(self._events.read_new()):
                match event:
                    case Began() if event.id in trial.tests:
                        begun += 1
                    case Ended() if event.result and event.result.state.is_bad:
                        message = first_line(self._mask.text(event.result.message))
                    case Exited() if begun:
                        ending = Ending(event.code) if event.finished else Ending.FAILED
                        return Report(ending, begun, message or _death(event))
                    case Exited():
                        raise CannotRunError(
                            f"pytest {describe_exit(event.code)} before any test; see {self._log}"
                        )
            if (code := self._process.poll()) is not None:
                raise CannotRunError(f"pytest {describe_exit(code)} between mutants; see {self._log}")
        raise CannotRunError("the run was cancelled")


def _death(event: Exited) -> str:
    if fatal_signal(event.code) == "SIGPROF" or event.code == _CODE_OF_A_TIMEOUT:
        return "the test hung"
    return "" if event.finished else f"the test process {describe_exit(event.code)}"
