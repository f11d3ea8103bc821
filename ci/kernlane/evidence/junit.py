"""kernlane's own JUnit XML, in and out."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, ParseError, SubElement

from kernlane.model.results import Result, State
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import STAMP, DamagedFileError, check_format, replacing
from kernlane.util.text import first_line, printable
from kernlane.util.typed_data import parse, plain

# JUnit has no place for a node id or for most of our states, so a shard's file has the result here.
_RESULT_PROPERTY = "kernlane"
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
    stamp = {key: str(value) for key, value in STAMP.items()} | ({"run": run} if run else {})
    everything = [result for results in suites.values() for result in results]
    root = Element("testsuites", stamp | _statistics(everything))
    for name, results in suites.items():
        suite = _add(root, "testsuite", name=name, **_statistics(results))
        for result in results:
            _add_case(suite, result, whole=bool(run))
    with replacing(path) as file:
        ElementTree(root).write(file, "unicode", xml_declaration=True)


def _add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    """ElementTree escapes markup, but would write the control characters that XML forbids."""
    child = SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})
    child.text = printable(text)
    return child


def _statistics(results: Collection[Result]) -> dict[str, str]:
    tags = Counter(_TAGS.get(result.state) for result in results)
    return {
        "tests": str(len(results)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }


def _add_case(suite: Element, result: Result, *, whole: bool) -> None:
    file, _, name = result.id.partition("::")
    module = file.removesuffix(".py").replace("/", ".")
    case = _add(suite, "testcase", name=name or file, classname=module, time=f"{result.seconds:.3f}")
    case.tail = "\n"
    properties = _add(case, "properties")
    _add(properties, "property", name="nodeid", value=result.id)
    # Of a plain pass, the journal's record is enough.
    if whole and (result.state is not State.PASSED or result.message or not result.id.isprintable()):
        stored = json.dumps({key: value for key, value in plain(result).items() if key != "output"})
        _add(properties, "property", name=_RESULT_PROPERTY, value=stored)
    if tag := _TAGS.get(result.state):
        text = "\n\n".join(filter(None, [result.message, result.repro]))
        _add(case, tag, text, message=first_line(result.message), type=result.state)
    if result.output:
        _add(case, "system-out", result.output)


def read_junit(path: Path, run: str, known: Mapping[str, Result]) -> list[Result]:
    """The results in a shard's file, which must be from this run. A plain pass is taken from `known`."""
    try:
        document = ElementTree().parse(path)
    except (OSError, ParseError, ValueError, LookupError) as error:
        raise DamagedFileError(f"{path} cannot be read: {error}") from None
    check_format(document.get("format"), path)
    if document.get("run") != run:
        raise DamagedFileError(f"{path} is from another run")
    try:
        return [_result(case, known) for case in document.iter("testcase")]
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
