"""What another producer's `<testcase>` means. All pure."""

import functools
import math
import re
from xml.etree.ElementTree import Element

from kernlane.model.results import SUITE, Result, State
from kernlane.util.text import clip

_TAGS = {
    "error": State.ERROR,
    "failure": State.FAILED,
    "rerunError": State.ERROR,
    "rerunFailure": State.FAILED,
    "flakyError": State.FLAKY,
    "flakyFailure": State.FLAKY,
    "skipped": State.SKIPPED,
}
# Of `status` and `result`, which GoogleTest, CTest and others set without any child element.
_STATUSES = {
    **dict.fromkeys(["", "run", "completed", "pass", "passed", "ok", "success", "fixed"], State.PASSED),
    **dict.fromkeys(["error", "errored", "broken", "aborted", "crashed", "timeout"], State.ERROR),
    **dict.fromkeys(["fail", "failed", "failure"], State.FAILED),
    **dict.fromkeys(["notrun", "disabled", "skip", "skipped", "suppressed", "ignored"], State.SKIPPED),
    **dict.fromkeys(["pending", "untested"], State.SKIPPED),
    "xfail": State.XFAILED,
}
# CTest fails for these, and yet writes them down as skips.
_FAULTS_OF_CTEST = ("Unable to find executable", "Required Files Missing", "Fixture dependency failed")
# Of a child's `type`: pytest's, and those in our own merged file.
_TYPES = {
    ("skipped", "pytest.xfail"): State.XFAILED,
    ("skipped", "xfailed"): State.XFAILED,
    ("error", "crashed"): State.CRASHED,
    ("error", "timeout"): State.TIMEOUT,
    ("error", "missing"): State.MISSING,
}
_UNITS = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "min": 60}


def result_of(element: Element, suite: str) -> Result | None:
    """The result of a test case, or of a fault that lies directly in a suite."""
    if element.tag in ("error", "failure"):
        return Result(f"{suite or 'suite'}::{SUITE}", State.ERROR, message=_message(element))
    if element.tag != "testcase":
        return None
    is_bare = not (len(element) or "status" in element.attrib or "result" in element.attrib)
    state, message = (State.PASSED, "") if is_bare else min(_outcomes(element), key=lambda o: o[0].rank)
    if not (element.get("name") or state.is_bad):
        return None
    output = _output(element) if state.is_bad else ""
    return Result(_test_id(element, suite), state, parse_seconds(element.get("time", "")), message, output)


def _outcomes(case: Element) -> list[tuple[State, str]]:
    children = [child for child in case if child.tag in _TAGS]
    if any(child.tag == "skipped" and child.get("type") == "todo" for child in children):
        return [(State.XFAILED, "todo")]  # Node lets such a test fail.
    outcomes = [(_state(child), _message(child)) for child in children]
    for key in ("status", "result"):
        word = case.get(key, "")
        state = _STATUSES.get(word.lower())
        if state is None and not children:
            outcomes.append((State.MISSING, f"its {key} {word[:40]!r} is unknown, so it is no pass"))
        elif state and state is not State.PASSED:
            outcomes.append((state, f"{key} {word}"))
    return outcomes or [(State.PASSED, "")]


def _state(child: Element) -> State:
    if child.tag == "skipped" and child.get("message") in _FAULTS_OF_CTEST:
        return State.ERROR
    return _TYPES.get((child.tag, child.get("type", "")), _TAGS[child.tag])


def _output(case: Element) -> str:
    return clip(
        "\n".join(child.text or "" for child in case if child.tag in ("system-out", "system-err")).strip()
    )


def _message(element: Element) -> str:
    headline, body = element.get("message", "").strip(), "".join(element.itertext()).strip()
    kind = element.get("type", "")
    if re.search("(Error|Exception)$", kind) and kind not in headline and kind not in body:
        headline = f"{kind}: {headline}".removesuffix(": ")
    return clip(body if body.startswith(headline) else f"{headline}\n\n{body}".strip())


def _test_id(case: Element, suite: str) -> str:
    """A pytest test gets its node id back, so that it shares a row with kernlane's own runs of it."""
    for item in case.iter("property"):
        if item.get("name") == "nodeid" and (recorded := item.get("value")):
            return recorded
    group, name = case.get("classname", ""), case.get("name") or "(no name)"
    if suite != "pytest" and not case.get("file", "").endswith(".py"):
        # Node gives every case the class name "test".
        return f"{suite if group in ('', 'test') else group}::{name}".removeprefix("::")
    if not group:  # A file that was skipped, or that could not be imported.
        return f"{name.replace('.', '/')}.py" if "." in name or name.isidentifier() else name
    return f"{_node_of(group)}::{name}"


@functools.lru_cache(maxsize=1024)
def _node_of(class_name: str) -> str:
    modules, inside = class_name.split("."), list[str]()
    while len(modules) > 1 and modules[-1][:1].isupper():
        inside.insert(0, modules.pop())
    return "::".join([f"{'/'.join(modules)}.py", *inside])


def parse_seconds(text: str) -> float:
    """Of 0,5 and 1,234.5 and 1.234,5 and 1.5s alike. What is no time counts as none."""
    if len(text) < 20 and text.replace(".", "", 1).isdecimal():
        return float(text)
    match = re.fullmatch(r"([\d.,]+(?:e[-+]?\d+)?)([a-zµ]*)", re.sub(r"[\s']", "", text[:50].lower()))
    if not match:
        return 0.0
    number = match[1]
    # The last separator is the decimal one, unless it is repeated.
    decimal = max(".,", key=number.rfind)
    grouping = ".," if number.count(decimal) > 1 else ".,".replace(decimal, "")
    try:
        seconds = float(re.sub(f"[{grouping}]", "", number).replace(",", ".")) * _UNITS[match[2]]
    except (ValueError, KeyError):
        return 0.0
    return seconds if math.isfinite(seconds) else 0.0
