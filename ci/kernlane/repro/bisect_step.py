"""Judge the commit that is checked out. `git bisect run` calls this at the top of the restored tree.

Usage: python -m kernlane.repro.bisect_step RUN_DIR TEST_ID CHECKOUT ROOT ENGINE IMAGE
"""

import sys
import threading
import traceback
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from kernlane.engines.base import Engine
from kernlane.engines.choose import RUNTIMES
from kernlane.engines.containers.engine import ContainerEngine
from kernlane.model.manifest import Image
from kernlane.repro.likeness import Departure, departure
from kernlane.repro.record import Record, find_record
from kernlane.repro.rerun import recorded_engine, rerun
from kernlane.repro.tree import Tree
from kernlane.run.run import cancel_on_signals
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.git import find_commit
from kernlane.util.text import first_line, one_line, say


class Step(IntEnum):
    """The exit codes of `git bisect run`."""

    GOOD = 0
    BAD = 1
    SKIP = 125
    ABORT = 255


@dataclass(frozen=True)
class Judgement:
    step: Step
    departure: Departure | None = None  # How it failed, if not as in the run.


def judge_commit(
    record: Record, tree: Tree, engine: Engine, cancelled: threading.Event, name: str
) -> Judgement:
    """A commit at which the test is absent, or cannot be built or imported, is neither good nor bad."""
    # The checkout has these submodules, but not the commits of them that this one needs.
    if lacking := [path for path in tree.lacking_submodules() if (tree.checkout / path / ".git").exists()]:
        print(one_line(f"at {name}: cannot run: `git fetch` in the submodule {lacking[0]} first"), flush=True)
        return Judgement(Step.SKIP)
    try:
        with rerun(record, record.cases(), tree, engine, cancelled) as again:
            result = again.result_of(record.result.id)
    except UsageError as error:
        print(one_line(f"at {name}: cannot run: {str(error).partition(';')[0]}"), flush=True)
        return Judgement(Step.SKIP)
    other = departure(record.result, result)
    news = f"at {name}: {result.state} {first_line(result.message, 100)}".strip()
    print(one_line(f"{news} (not as in the run)" if other else news), flush=True)
    step = Step.BAD if result.state.is_bad else Step.GOOD if result.state.is_pass else Step.SKIP
    return Judgement(step, other)


def main(run: str, test: str, checkout: str, root: str, engine_name: str, image: str) -> Step:
    record, tree = find_record(Path(run), test), Tree(Path(checkout), Path(root), Path.cwd())
    with cancel_on_signals() as cancelled:
        if runtime := RUNTIMES.get(engine_name):
            pinned = Image(image, runtime.image_id(image) or "")
            engine: Engine = ContainerEngine(runtime, pinned, record.manifest.target.device_flags)
        else:
            engine = recorded_engine(record.manifest, tree, "host", cancelled)
        tree.switch(commit := find_commit(tree.top, "HEAD"))  # git has left the submodules as they were.
        return judge_commit(record, tree, engine, cancelled, commit[:8]).step


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except Exception as failure:  # Python's own exit code, 1, would mark the commit bad.
        say(str(failure) if isinstance(failure, CannotRunError) else traceback.format_exc())
        sys.exit(Step.ABORT)
