"""`kernlane matrix`: run folders, benchmarks and other producers' JUnit, joined into one report."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernlane.config.columns import possible_columns
from kernlane.config.settings import load_project
from kernlane.contract import layout
from kernlane.evidence.imported_junit import LabelledFile, import_junit, labelled_files
from kernlane.evidence.reconcile import Evidence, reconcile
from kernlane.evidence.runfolder import gather
from kernlane.history import with_history
from kernlane.model.matrix import Matrix
from kernlane.report import write_report
from kernlane.selection.shelf import shelve
from kernlane.util.errors import UsageError, suggest
from kernlane.util.stamped_files import check_out_folder, resolved


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Results hold no cycles, and the collector's walks over them take a third of a large merge."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_collection()
def merge(
    inputs: Sequence[str | Path],
    out: Path,
    expect: Sequence[str] = (),
    *,
    history: Path | None = None,
    mixed_revisions: bool = False,
) -> Matrix:
    check_out_folder(out)
    if history:
        check_out_folder(history, "--history")
    folders, files = _sorted_inputs(inputs)
    _check_not_replaced(files, out)
    # `results/*` may also name the history.
    folders = [folder for folder in folders if not history or resolved(folder) != resolved(history)]
    evidence = gather(folders, out.resolve())
    _check_labels(files, evidence)
    evidence = replace(evidence, imported=tuple(map(import_junit, files)))
    _check_expected(expect, evidence)
    matrix = reconcile(evidence, expect=expect, mixed_revisions=mixed_revisions)
    if history:
        settings = load_project(Path.cwd()).settings
        fail_slower, keep = settings.fail_slower_benchmarks, settings.history_runs
        matrix = with_history(matrix, history, fail_slower=fail_slower, keep=keep, is_chosen=bool(expect))
        with contextlib.suppress(OSError):  # The matrix already says that the history cannot be written.
            shelve(history, folders, matrix.columns, keep)
    write_report(matrix, out)
    return matrix


def _sorted_inputs(inputs: Sequence[str | Path]) -> tuple[list[Path], list[LabelledFile]]:
    folders, files = [], []
    for item in inputs:
        label, equals, _ = str(item).partition("=")
        if isinstance(item, Path) or not equals or "/" in label or Path(item).exists():
            folders.append(Path(item))
        else:
            files += labelled_files(item)
    return folders, list(dict.fromkeys(files))


def _check_not_replaced(files: Sequence[LabelledFile], out: Path) -> None:
    for file in files:
        if resolved(file.path) == resolved(out / layout.JUNIT):
            raise UsageError(f"the report would take the place of {file.path}; pass another --out")


def _check_labels(files: Sequence[LabelledFile], evidence: Evidence) -> None:
    """A file says nothing of where it ran, so it must not fill a gap in a run that does."""
    if taken := {file.label for file in files} & evidence.kinds().keys():
        raise UsageError(f"a run already has the column {min(taken)!r}; label the file {min(taken)}-junit")


def _check_expected(expect: Sequence[str], evidence: Evidence) -> None:
    if absent := [name for name in expect if name not in evidence.kinds()]:
        project = load_project(Path.cwd())
        valid = set(possible_columns(project.table, project.settings.variants))
        if unknown := next((name for name in absent if name not in valid), None):
            fix = suggest(unknown, {*project.table.targets, *evidence.kinds()})
            raise UsageError(f"--expect names the unknown target {unknown!r}; {fix}")
