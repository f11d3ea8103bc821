"""The last job's part: `kernlane matrix --github`."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kernlane.contract import layout
from kernlane.model.matrix import Matrix, Verdict, read_verdict
from kernlane.report import write_report
from kernlane.schedulers.github.annotations import annotate
from kernlane.schedulers.github.runner import add_to_summary, issue_command, unsuccessful_jobs
from kernlane.util.stamped_files import DamagedFileError


def publish(matrix: Matrix, folder: Path) -> Matrix:
    """Return the final matrix. `folder` holds its report, and is to be uploaded as `report-ATTEMPT`."""
    attempt = os.environ.get("GITHUB_RUN_ATTEMPT", "1")
    doubts = _doubts(matrix)
    notes = [] if attempt == "1" else ["; ".join([f"this is attempt {attempt}", *_earlier_attempts()])]
    if doubts or notes:
        matrix = replace(matrix, problems=(*doubts, *matrix.problems), notes=(*matrix.notes, *notes))
        write_report(matrix, folder)
    hint = _download_hint(folder, f"report-{attempt}")
    add_to_summary(f"{hint}\n\n{(folder / layout.MATRIX_MARKDOWN).read_text(encoding='utf-8')}")
    for annotation in annotate(matrix):
        issue_command(annotation.level, {"title": annotation.title, **annotation.place}, annotation.message)
    return matrix


def _earlier_attempts() -> Iterator[str]:
    """Re-running all jobs deletes their artifacts, so the workflow keeps the reports that were not green."""
    folder = os.environ.get("KERNLANE_ATTEMPTS")
    for file in sorted(Path(folder).glob(f"report-*/{layout.MATRIX_JSON}")) if folder else ():
        with contextlib.suppress(DamagedFileError):
            name, verdict = file.parent.name, read_verdict(file)
            where = f"{name} in the artifact earlier-attempts"
            yield f"attempt {name.removeprefix('report-')} was {verdict}, see {where}"


def _doubts(matrix: Matrix) -> list[str]:
    """Artifacts outlive an attempt, so a job that was run again and never ended may have left an old one."""
    return [
        f"the job {job!r} ended as {end!r}, so its results may be absent or an earlier attempt's; see its log"
        for job, end in unsuccessful_jobs().items()
        if end != "failure" or matrix.verdict is not Verdict.RED  # A red test explains a failed job.
    ]


def _download_hint(folder: Path, artifact: str) -> str:
    run = os.environ.get("GITHUB_RUN_ID", "RUN_ID")
    command = shlex.join(["gh", "run", "download", run, "--name", artifact, "--dir", os.path.relpath(folder)])
    return f"For `matrix.html`, the logs and the repro commands, run this in a checkout: `{command}`"
