"""`kernlane repro`: one test again, as it ran."""

import itertools
import shlex
import threading
from pathlib import Path

from kernlane.engines.base import Engine
from kernlane.model.manifest import Manifest
from kernlane.model.matrix import Verdict
from kernlane.model.results import BUILD, Result, State
from kernlane.repro.differences import differing, machine_facts, rebuilt, stack_facts
from kernlane.repro.gaps import gaps
from kernlane.repro.likeness import departure
from kernlane.repro.record import Record
from kernlane.repro.rerun import recorded_engine, rerun
from kernlane.repro.tree import Tree, restored
from kernlane.run.probe import Testbed
from kernlane.util.text import counted, first_line, one_line, printable, say, tail

_PYTEST = "python3 -m pytest -p kernlane.testing.plugin --kernlane"


def repro(
    record: Record, checkout: Path, engine: str, cancelled: threading.Event, *, with_preceding: bool
) -> int:
    cases = record.cases(with_preceding=with_preceding)
    with restored(checkout, record.manifest.source) as tree:
        place = recorded_engine(record.manifest, tree, engine, cancelled)
        with rerun(record, cases, tree, place, cancelled) as again:
            _announce(record.manifest, tree, place, again.testbed)
            if len(cases) > 1:
                print(f"running {counted(len(cases), 'test')}, in the order of their worker", flush=True)
            result = again.result_of(record.result.id)
        for line in printable(_output(result)).splitlines():
            print(f"  | {line}".rstrip())  # The bar keeps a CI runner from taking a line for a command.
    other = departure(record.result, result)
    if other:
        print(one_line(str(other)))
    then = f"{record.result.state}, but differently" if other else record.result.state
    print(one_line(f"{result.state}: {result.id} (in the run: {then})"))
    if result.state.is_bad:
        return Verdict.RED.exit_code
    return (Verdict.GREEN if result.state.is_pass else Verdict.INCOMPLETE).exit_code


def open_shell(record: Record, checkout: Path, engine: str, cancelled: threading.Event) -> int:
    """The tree is kept, since the user may have edited it."""
    is_script = record.result.id in record.manifest.selection.scripts
    with restored(checkout, record.manifest.source, keep=True) as tree:
        say(f"delete {tree.top.parent} when you are done")
        place = recorded_engine(record.manifest, tree, engine, cancelled)
        with rerun(record, record.cases(), tree, place, cancelled, tree.top.with_name("builds")) as again:
            _announce(record.manifest, tree, place, again.testbed)
            say(f"the source is in {again.request.project.root}")
            if failure := again.build_failure:
                say(f"{first_line(failure.message)}; see {again.folder / failure.log}")
            words = [record.result.id, *(() if is_script else again.request.selection.pytest_args)]
            command = f"{'python3' if is_script else _PYTEST} {shlex.join(words)}"
            if build := again.request.project.settings.build:
                print(one_line(f"the build command was: {build}"), flush=True)
            if record.result.id != BUILD:
                print(one_line(f"to run the test: {command}"), flush=True)
            return again.testbed.launcher.shell(again.folder)


def _announce(then: Manifest, tree: Tree, engine: Engine, now: Testbed) -> None:
    where = f"in {engine.image.name}" if engine.image else "on the host"
    print(one_line(f"{then.column}: {then.source}, seed {then.selection.seed}, {where}"))
    differences = [
        *differing(machine_facts(then.machine), machine_facts(now.machine)),
        *differing(
            stack_facts(then.engine, then.image, then.packages | then.versions),
            stack_facts(engine.name, engine.image, (then.packages and now.packages) | now.versions),
        ),
        *rebuilt(then.image, engine.image),
        *gaps(then, tree, engine),
    ]
    lines = [f"differs here: {difference}" for difference in differences]
    print(*map(one_line, lines or ["source, stack, card and driver are as in the run"]), sep="\n", flush=True)


def _output(result: Result) -> str:
    """The test's own part of its worker's log, which ends with the traceback where there is one."""
    log = tail(Path(result.log)) if result.log else ""
    _, found, own = log.rpartition(f"\n>>> {one_line(result.id)}\n")
    output = own.partition("\n>>> ")[0] if found and result.state is not State.MISSING else result.output
    # A message is its reasons, and then that traceback again.
    news = itertools.takewhile(lambda part: not _begins_in(part, output), result.message.split("\n\n"))
    return "\n\n".join([output.strip(), *news]).strip()


def _begins_in(text: str, output: str) -> bool:
    return text.strip().partition("\n")[0] in output
