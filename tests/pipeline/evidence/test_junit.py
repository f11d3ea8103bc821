"""kernlane's own JUnit files and journals give back what was written."""

import string
from dataclasses import replace
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from kernlane.evidence.junit import read_junit, write_junit
from kernlane.model.results import Result, State
from kernlane.util.jsonl import Journal

TEXT = st.text(string.printable + "é\0{}", max_size=12) | st.sampled_from(["{0}", "a/b.py::t['\"<&>']"])
RESULTS = st.builds(Result, TEXT, st.sampled_from([State.PASSED, *State]), st.just(0.25), st.just("") | TEXT)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(RESULTS, max_size=4), st.lists(RESULTS, max_size=2), TEXT)
def test_any_text_comes_back_in_its_suite(tmp_path_factory, first, second, name):
    path = tmp_path_factory.getbasetemp() / "any.xml"
    write_junit(path, {name: first, f"{name}2": second}, "run")
    assert read_junit(path, "run", {}) == first + second
    assert [len(suite) for suite in ElementTree.parse(path).getroot()] == [len(first), len(second)]


def test_a_plain_pass_is_named_like_any_other_case(tmp_path):
    passed = Result("a/b's.py::C::t[{1}<\"&]", State.PASSED, 1.5)
    write_junit(tmp_path / "junit.xml", {"cpu": [passed, replace(passed, state=State.FAILED)]})
    quick, usual = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert quick.attrib == usual.attrib == {"name": 'C::t[{1}<"&]', "classname": "a.b's", "time": "1.500"}


def test_a_line_torn_anywhere_costs_only_itself(tmp_path):
    line = b'{"id": "a,b", "kernels": [{"name": "k"}]}'
    for size in range(len(line)):
        (tmp_path / "journal").write_bytes(b'{"n": 1}\n' + line[:size] + b'\n{"n": 2}\n')
        assert Journal(tmp_path / "journal").read_new() == [{"n": 1}, {"n": 2}]
