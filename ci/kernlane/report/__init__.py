"""The matrix as people and other tools read it."""

from collections.abc import Iterator
from pathlib import Path

from kernlane.contract import layout
from kernlane.evidence.junit import write_junit
from kernlane.model.matrix import Matrix, render_json
from kernlane.model.results import Result, State
from kernlane.report.causes import analyse
from kernlane.report.html import render_html
from kernlane.report.markdown import render_markdown
from kernlane.report.summary import summarise
from kernlane.util.stamped_files import write_text


def write_report(matrix: Matrix, folder: Path) -> None:
    suites = {column.name: list(column.results.values()) for column in matrix.columns}
    if reasons := list(_other_reasons(matrix)):
        suites["kernlane"] = [*suites.get("kernlane", ()), *reasons]
    write_junit(folder / layout.JUNIT, suites)
    summary, causes = summarise(matrix), [cause.as_json() for cause in analyse(matrix).causes]
    write_text(folder / layout.MATRIX_MARKDOWN, render_markdown(summary))
    write_text(folder / layout.MATRIX_HTML, render_html(matrix, summary))
    write_text(folder / layout.MATRIX_JSON, render_json(matrix, causes))


def _other_reasons(matrix: Matrix) -> Iterator[Result]:
    """What rules out green and is no test's result. A tool that reads only the XML must see it too."""
    if problems := matrix.all_problems():
        yield Result("(incomplete)", State.MISSING, message="\n".join(problems))
    for benchmark in matrix.benchmarks:
        yield from (
            Result(f"{benchmark.gpu}::{r.name}", State.ERROR, 0, r.error) for r in benchmark.rows if r.error
        )
    for change in matrix.changes:
        if change.is_bad:
            yield Result(f"{change.where}::{change.subject}", State.ERROR, message=change.detail)
