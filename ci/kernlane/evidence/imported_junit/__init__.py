"""JUnit files from other producers, each named on the command line as LABEL=FILE.xml."""

import glob
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from kernlane.evidence.imported_junit.cases import result_of
from kernlane.evidence.imported_junit.document import elements, read_pieces
from kernlane.evidence.reconcile import ImportedReport
from kernlane.model.results import State
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import DamagedFileError


@dataclass(frozen=True)
class LabelledFile:
    label: str
    path: Path


def labelled_files(word: str) -> list[LabelledFile]:
    """What LABEL=FILE.xml stands for. A shell expands neither `~` nor `*` after the label, so we do."""
    label, _, name = word.partition("=")
    if not name or not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", label.lower()):
        raise UsageError(
            f"{word!r} is no folder and no LABEL=FILE.xml; a label has letters, digits and '._-'"
        )
    path = Path.home() / name[2:] if name.startswith("~/") else Path(name)
    matches = [] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    return [LabelledFile(label.lower(), Path(match)) for match in matches or [str(path)]]


def import_junit(file: LabelledFile) -> ImportedReport:
    """A damaged file gives the results that come before the damage, and a problem."""
    results, problems, counted_bad, is_dated = [], [], 0, False
    identity = hashlib.sha256()

    def pieces() -> Iterator[str]:
        for piece in read_pieces(file.path):
            identity.update(piece.encode())
            yield piece

    try:
        for element, suite in elements(pieces(), file.path):
            if element.tag != "testcase":
                counted_bad = max(counted_bad, _counted_bad(element))
                is_dated |= "timestamp" in element.attrib
            elif not element.get("name"):  # pytest leaves one when it is interrupted.
                problems.append(f"{file.path} has a test case with no name, so its run was cut short")
            if result := result_of(element, suite):
                results.append(result)
    except DamagedFileError as error:
        problems.append(str(error))
    if not (results or problems):
        problems.append(f"{file.path} holds no test case")
    states = [result.state for result in results]
    if counted_bad > states.count(State.FLAKY) + states.count(State.XFAILED) and not any(
        s.is_bad for s in states
    ):
        problems.append(f"{file.path} counts failures or errors that none of its test cases shows")
    if results and not is_dated:  # Two runs could then have the same text.
        identity.update(str(file.path.stat().st_mtime_ns).encode())
    return ImportedReport(file.label, identity.hexdigest(), tuple(results), tuple(problems))


def _counted_bad(suite: Element) -> int:
    counts = (suite.get(key, "").strip()[:9] for key in ("failures", "errors"))
    return sum(int(count) for count in counts if count.isdecimal())
