"""kernlane's own JUnit XML, in and out."""

import functools
import html
import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, ParseError, SubElement, tostring

from kernlane.model.results import Result, State
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import STAMP, DamagedFileError, check_format, replacing
from kernlane.util.text import first_line, printable
from kernlane.util.typed_data import parse, plain

# JUnit has no place for a node id or for most of our states, so a shard's file has the result here.
_RESULT_PROPERTY = "kernlane"
_GAP = "\0"  # In no printable text.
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
        _add(root, "testsuite", name=name, **_statistics(results)).text = _GAP
    # The cases go into the gaps one by one, since a tree of 100,000 takes seconds to build and to walk.
    opening, *closings = tostring(root, "utf-8", xml_declaration=True).decode().split(_GAP)
    with replacing(path) as file:
        file.write(opening)
        for results, closing in zip(suites.values(), closings, strict=True):
            file.writelines(_case_text(result, whole=bool(run)) for result in results)
            file.write(closing)


def _case_text(result: Result, *, whole: bool) -> str:
    # Of a plain pass, the journal's record is enough.
    is_plain = result.state is State.PASSED and not result.message and result.id.isprintable()
    seconds = f"{result.seconds:.3f}"
    if is_plain and not result.output:
        return _blank_case().format(*_names(html.escape(result.id)), seconds)
    case = _new_case(*_names(result.id), seconds)
    if whole and not is_plain:
        stored = json.dumps({key: value for key, value in plain(result).items() if key != "output"})
        _add(case[0], "property", name=_RESULT_PROPERTY, value=stored)
    if tag := _TAGS.get(result.state):
        text = "\n\n".join(filter(None, [result.message, result.repro]))
        _add(case, tag, text, message=first_line(result.message), type=result.state)
    if result.output:
        _add(case, "system-out", result.output)
    return tostring(case, "unicode")


@functools.cache
def _blank_case() -> str:
    """Plain passes differ only in four values, so ElementTree writes one for them all."""
    return tostring(_new_case("{0}", "{1}", "{2}", "{3}"), "unicode")


def _names(test_id: str) -> tuple[str, str, str]:
    file, _, name = test_id.partition("::")
    return test_id, file.removesuffix(".py").replace("/", "."), name or file


def _new_case(test_id: str, module: str, name: str, seconds: str) -> Element:
    case = Element("testcase", name=printable(name), classname=printable(module), time=seconds)
    case.tail = "\n"
    _add(_add(case, "properties"), "property", name="nodeid", value=test_id)
    return case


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
