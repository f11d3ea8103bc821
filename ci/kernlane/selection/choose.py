"""Choose the tests that a change can affect. Whatever is in doubt runs."""

from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from kernlane.config.request import Request
from kernlane.config.settings import covers
from kernlane.model.affected import Affected
from kernlane.model.conditions import contrast
from kernlane.model.manifest import Manifest
from kernlane.model.results import State
from kernlane.selection.changes import Changes, UnboundedChangeError
from kernlane.selection.files import Files
from kernlane.selection.record import Record, Tested, machine_of, software_of
from kernlane.util.typed_data import read_toml

_SETTLED = (State.PASSED, State.SKIPPED, State.XFAILED)


def choose(
    record: Record, request: Request, manifest: Manifest, files: Files, tests: Sequence[str]
) -> Affected:
    """`manifest` describes this run."""
    try:
        _check_comparable(record, request, manifest)
        changes = Changes(record, files, tests, builds=bool(request.project.settings.build))
        depending = changes.tests_affected()
    except UnboundedChangeError as error:
        return Affected(str(record), everything=str(error))
    always, reasons = request.project.settings.always_run, {}
    for test in tests:
        if any(covers(pattern, test) for pattern in always):
            reasons[test] = "always_run names it"
        elif reason := _doubt(record.tests.get(test)) or depending.get(test):
            reasons[test] = reason
    idle = [pattern for pattern in always if not any(covers(pattern, test) for test in tests)]
    return Affected(
        str(record),
        reasons=reasons,
        unaffected=tuple(test for test in tests if test not in reasons),
        remarks=tuple(f"always_run has {pattern!r}, which names none of these tests" for pattern in idle),
    )


def _check_comparable(record: Record, request: Request, manifest: Manifest) -> None:
    before, now = record.software, software_of(manifest)
    # Shards on machines that differ must still arrive at one plan.
    if not request.options.shard:
        before, now = before | record.machine, now | machine_of(manifest)
    # The project's own version may count its commits.
    own = {_own_package(request.project.root): ""}
    if difference := contrast([before | own, now | own]):
        raise UnboundedChangeError(f"this run differs from {record}: {difference}")
    if not any(tested.state.is_pass for tested in record.tests.values()):
        raise UnboundedChangeError(f"no test passed in {record}")
    if record.has_stray_fault:
        raise UnboundedChangeError(f"{record} had a fault that any test may have caused")


def _own_package(root: Path) -> str:
    file = root / "pyproject.toml"
    project = read_toml(file).get("project") if file.is_file() else None
    return canonicalize_name(str(project.get("name", ""))) if isinstance(project, dict) else ""


def _doubt(tested: Tested | None) -> str:
    if tested is None:
        return "it is new, or was not in the earlier run"
    if tested.state not in _SETTLED:
        return f"its state in the earlier run was {tested.state}"
    return "" if tested.uses else "the earlier run has no record of what it used"
