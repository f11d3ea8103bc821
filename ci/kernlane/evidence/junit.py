"""kernlane's own JUnit XML, in and out. The only module that uses junitparser."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from html import escape
from pathlib import Path
from xml.etree.ElementTree import Element

import junitparser

from kernlane.model.results import Result, State
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import FORMAT, DamagedFileError, check_format, write_text
from kernlane.util.text import first_line, printable
from kernlane.util.typed_data import parse, plain

# JUnit has no place for a node id or for most of our states, so a shard's file has the result here.
_RESULT_PROPERTY = "kernlane"
_MARKUP = re.compile('[&<>"]')
_TAGS = {
    State.CRASHED: "error",
    State.TIMEOUT: "error",
    State.ERROR: "error",
    State.MISSING: "error",
    State.FAILED: "failure",
    State.FLAKY: "flakyFailure",
    State.XFAILED: "skipped",
    State.SKIPPED: "skipped",
}


def write_junit(path: Path, suites: Mapping[str, Collection[Result]], run: str | None = None) -> None:
    """With `run`, the file is a shard's, which `read_junit` reads back."""
    write_text(path, _document(suites, run))


def _document(suites: Mapping[str, Collection[Result]], run: str | None) -> Iterator[str]:
    """As text, piece by piece: junitparser's tree of 100,000 cases costs more than the rest of a merge."""
    stamp = f'generator="kernlane" format="{FORMAT}"' + (f" run={_quoted(run)}" if run else "")
    everything = [result for results in suites.values() for result in results]
    yield f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {stamp} {_statistics(everything)}>\n'
    for name, results in suites.items():
        yield f"<testsuite name={_quoted(name)} {_statistics(results)}>\n"
        yield from (_case(result, whole=bool(run)) for result in results)
        yield "</testsuite>\n"
    yield "</testsuites>\n"


def _statistics(results: Collection[Result]) -> str:
    tags, seconds = Counter(_TAGS.get(r.state) for r in results), sum(r.seconds for r in results)
    counts = f'failures="{tags["failure"]}" errors="{tags["error"]}" skipped="{tags["skipped"]}"'
    return f'tests="{len(results)}" {counts} time="{seconds:.3f}"'


def _case(result: Result, *, whole: bool) -> str:
    file, _, name = result.id.partition("::")
    properties = f'<property name="nodeid" value={_quoted(result.id)}/>'
    # Of a plain pass, the journal's record is enough.
    if whole and (result.state is not State.PASSED or result.message or not result.id.isprintable()):
        stored = json.dumps({key: value for key, value in plain(result).items() if key != "output"})
        properties += f'<property name="{_RESULT_PROPERTY}" value={_quoted(stored)}/>'
    body = f"<properties>{properties}</properties>"
    if tag := _TAGS.get(result.state):
        text = _escaped("\n\n".join(filter(None, [result.message, result.repro])))
        body += f'<{tag} message={_quoted(first_line(result.message))} type="{result.state}">{text}</{tag}>'
    if result.output:
        body += f"<system-out>{_escaped(result.output)}</system-out>"
    names = f"name={_quoted(name or file)} classname={_quoted(file.removesuffix('.py').replace('/', '.'))}"
    return f'<testcase {names} time="{result.seconds:.3f}">{body}</testcase>\n'


def _escaped(text: str) -> str:
    return escape(printable(text))


def _quoted(text: str) -> str:
    """A parser would turn a raw newline or tab in an attribute into a space."""
    if text.isprintable() and not _MARKUP.search(text):
        return f'"{text}"'
    return '"' + _escaped(text).replace("\n", "&#10;").replace("\t", "&#9;") + '"'


def read_junit(path: Path, run: str, known: Mapping[str, Result]) -> list[Result]:
    """The results in a shard's file, which must be from this run. A plain pass is taken from `known`."""
    try:
        document = junitparser.JUnitXml.fromfile(str(path))
    except (OSError, SyntaxError, ValueError, LookupError, junitparser.JUnitXmlError) as error:
        raise DamagedFileError(f"{path} cannot be read: {error}") from None
    check_format(document._elem.get("format"), path)
    if document._elem.get("run") != run:
        raise DamagedFileError(f"{path} is from another run")
    try:
        return [_result(case, known) for case in document._elem.iter("testcase")]
    except (KeyError, ValueError, UsageError):
        raise DamagedFileError(f"{path} has a test case that kernlane did not write") from None


def _result(case: Element, known: Mapping[str, Result]) -> Result:
    properties = {item.get("name"): item.get("value", "") for item in case.iter("property")}
    if _RESULT_PROPERTY in properties:
        result = parse(Result, json.loads(properties[_RESULT_PROPERTY]), "testcase")
    elif (same := known.get(properties["nodeid"])) and same.state is State.PASSED and len(case) == 1:
        return same
    elif case.find("skipped") is None:
        result = Result(properties["nodeid"], State.PASSED, float(case.get("time", "")))
    else:
        result = Result(properties["nodeid"], State.SKIPPED)
    # Other tools go by the tags, so a tag that contradicts the property wins.
    should_have_tag = result.state.is_bad or result.state is State.MISSING
    if not should_have_tag and any(child.tag in ("failure", "error") for child in case):
        result = replace(result, state=State.FAILED)
    return replace(result, output=case.findtext("system-out", ""))
