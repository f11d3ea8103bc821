"""Other producers' JUnit files, as `LABEL=FILE.xml`."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernlane.cli import main
from kernlane.evidence.imported_junit import LabelledFile, document, import_junit
from kernlane.evidence.imported_junit.cases import parse_seconds
from kernlane.evidence.imported_junit.document import MAX_BYTES, MAX_DEPTH

GOOD = '<testcase classname="c" name="good"/>'
BAD = '<testcase classname="c" name="bad"><failure message="größe">why</failure></testcase>'


def suite(*cases, attributes='name="s"'):
    return f"<testsuite {attributes}>{''.join(cases)}</testsuite>"


@pytest.fixture
def merge(tmp_path, monkeypatch):
    """Write each label's file, join them, and give the exit code and matrix.json."""
    monkeypatch.chdir(tmp_path)

    def call(*words, **files):
        for label, content in files.items():
            (tmp_path / f"{label}.xml").write_bytes(content.encode() if isinstance(content, str) else content)
        code = main(["matrix", *words, *(f"{label}={label}.xml" for label in files)])
        return code, json.loads((tmp_path / "results" / "matrix.json").read_text())

    return call


def states(matrix, column="a"):
    return {test: row[column]["state"] for test, row in matrix["tests"].items() if column in row}


@pytest.mark.parametrize(
    ("attributes", "children", "state"),
    [
        ("", "", "passed"),
        ('status="run" result="completed"', "<system-out>error</system-out>", "passed"),
        ('status="notrun"', "", "skipped"),
        ('status="disabled"', "", "skipped"),
        ('status="run" result="skipped"', "", "skipped"),
        ('status="failed"', "", "failed"),
        ('status="timeout"', "", "error"),
        ('status="interrupted"', "", "missing"),
        ('status="notrun"', '<skipped message="SKIP_RETURN_CODE=77"/>', "skipped"),
        ('status="notrun"', '<skipped message="Unable to find executable"/>', "error"),
        ("", '<skipped type="todo"/><failure/>', "xfailed"),
        ('status="passed"', "<failure/>", "failed"),
        ("", '<skipped type="pytest.xfail"/>', "xfailed"),
        ("", "<flakyFailure><stackTrace>at A</stackTrace></flakyFailure>", "flaky"),
        ("", "<flakyError/>", "flaky"),
        ("", "<failure/><rerunFailure/>", "failed"),
        ("", "<skipped/><failure/>", "failed"),
        ("", "<skipped/><error/><failure/>", "error"),
    ],
)
def test_the_state_of_a_case(merge, attributes, children, state):
    _, matrix = merge(a=suite(f'<testcase classname="c" name="t" {attributes}>{children}</testcase>'))
    assert states(matrix) == {"c::t": state}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *{"0,5": 0.5, "1,234.5": 1234.5, "1.234,5": 1234.5, "1,234,567": 1234567, "1 234,5": 1234.5}.items(),
        *{"1.5s": 1.5, "250 ms": 0.25, "1.0E-4": 1e-4, "7": 7}.items(),
        *((text, 0) for text in ("", "nan", "inf", "-1", "1e999", ",", "soon", "3 days")),
    ],
)
def test_times_as_they_are_written(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize(
    ("opening", "encoding"),
    [
        ('\r\n\r\n<?xml version="1.0" encoding="UTF-8"?>\r\n', "utf-8"),
        ('<?xml version="1.0" encoding="UTF-8"?>', "utf-8-sig"),
        ('<?xml version="1.0" encoding="UTF-16"?>', "utf-16"),
        ('<?xml version="1.0" encoding="UTF-8"?>', "utf-16"),
        ('<?xml version="1.0" encoding="UTF-16"?>', "utf-8"),
        ("", "utf-16-be"),
        ("<?xml version='1.0' encoding='windows-1252'?>", "cp1252"),
        ('<!DOCTYPE testsuite SYSTEM "junit.dtd">', "utf-8"),
    ],
)
def test_encodings_and_openings(merge, opening, encoding):
    code, matrix = merge(a=(opening + suite(GOOD, BAD)).encode(encoding))
    assert (code, matrix["problems"]) == (1, [])
    assert matrix["tests"]["c::bad"]["a"]["message"] == "größe\n\nwhy"


def test_colour_codes_are_spelt_out(merge):
    _, matrix = merge(
        a=suite('<testcase name="t"><failure>\x1b[31m&#27;[0m&#x1B;&#65;\0</failure></testcase>')
    )
    assert matrix["tests"]["s::t"]["a"]["message"] == r"\x1b[31m\x1b[0m\x1bA\x00"


def test_cases_count_at_any_depth_and_the_worst_of_one_id_stands(merge):
    failed_once = (
        '<testcase classname="c" name="twice"><failure/></testcase><testcase classname="c" name="twice"/>'
    )
    inner = suite(suite(failed_once), '<error message="setup"/>', attributes='name="outer"')
    _, matrix = merge(a=f"<testsuites>{GOOD}<testsuites>{inner}</testsuites></testsuites>")
    assert states(matrix) == {"c::good": "passed", "c::twice": "failed", "outer::(suite)": "error"}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "is empty"),
        (suite(GOOD)[:-5], "is cut short"),
        ("Traceback", "is not XML"),
        ("\0" * 1000, "is not XML"),
        ('<?xml version="1.0" encoding="none"?>' + suite(GOOD), "declares an encoding"),
        (suite('<testcase name="t"><flakyError/></testcase>', attributes='errors="3"'), "counts failures"),
        (suite(), "holds no test case"),
        (f"<coverage>{GOOD}</coverage>", "is not JUnit XML"),
        (suite(GOOD, '<testcase time="0.000"/>'), "has a test case with no name"),
        (suite(GOOD, attributes='errors="1"'), "counts failures or errors"),
        ('<!DOCTYPE testsuite [<!ENTITY a "b">]>' + suite(GOOD), "declares entities"),
        ("<testsuite>" * (MAX_DEPTH + 1), "nested deeper than the limit of 100"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_named_and_stops_no_other(merge, content, problem):
    code, matrix = merge(a=content, b=suite(GOOD))
    (named,) = matrix["problems"]
    assert (code, states(matrix, "b")) == (3, {"c::good": "passed"})
    assert named.startswith("a: a.xml ")
    assert problem in named


def test_nodes_cases_are_told_apart_by_their_suites(merge):
    case = '<testcase classname="test" name="works"/>'
    _, matrix = merge(a=suite(*(suite(case, attributes=f'name="{name}"') for name in "xy")))
    assert list(states(matrix)) == ["s > x::works", "s > y::works"]


def test_a_file_reads_the_same_in_pieces_of_any_size(merge, monkeypatch):
    content = suite(f'<testcase name="t"><failure>{"ü&#27;&amp;&#x1b;" * 5}</failure></testcase>')
    for size in range(8, 20):
        monkeypatch.setattr(document, "_PIECE", size)
        assert merge(a=content)[1]["tests"]["s::t"]["a"]["message"] == r"ü\x1b&\x1b" * 5


def test_only_a_tag_counts_towards_the_limit_on_one(merge, monkeypatch):
    monkeypatch.setattr(document, "_PIECE", 100)
    monkeypatch.setattr(document, "MAX_TAG_BYTES", 1000)
    long = "x" * 5000
    output = f'<testcase name="t"><system-out>{long}<![CDATA[{long}]]></system-out></testcase>'
    (problem,) = merge(a=suite(output), b=suite(f'<testcase name="{long}"/>'))[1]["problems"]
    assert problem.startswith("b: b.xml has a tag over the limit")


def test_a_failure_before_the_cut_still_counts(merge):
    code, matrix = merge(a=suite(BAD, GOOD)[:-20])
    assert (code, states(matrix)) == (1, {"c::bad": "failed"})


def test_an_absent_or_oversized_file_and_a_column_of_skips_are_incomplete(merge, tmp_path):
    with (tmp_path / "huge.xml").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    code, matrix = merge("a=gone.xml", "b=huge.xml", c=suite('<testcase name="t"><skipped/></testcase>'))
    assert code == 3
    assert matrix["problems"] == [
        "a: gone.xml cannot be read: No such file or directory",
        "b: huge.xml is over the limit of 256 MiB; capture less output",
        "c: no test passed",
    ]


def test_a_label_takes_any_case_and_many_files(merge, tmp_path):
    (tmp_path / "part1.xml").write_text(suite(GOOD))
    (tmp_path / "part2.xml").write_text(suite(BAD))
    code, matrix = merge("B200=part*.xml", "--expect", "b200,H100")
    assert (code, states(matrix, "b200")) == (1, {"c::good": "passed", "c::bad": "failed"})
    assert matrix["problems"] == ["h100: it was expected, and no run of it was found"]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.data())
def test_no_damage_to_a_file_raises(tmp_path_factory, data):
    whole = f'<?xml version="1.0" encoding="latin1"?><testsuites>{suite(GOOD, BAD)}</testsuites>'.encode()
    start = data.draw(st.integers(0, len(whole)))
    patch = data.draw(st.binary(max_size=4) | st.sampled_from([b"&#xD800;", b"<error/>", b"<testcase>"]))
    path = tmp_path_factory.getbasetemp() / "damaged.xml"
    path.write_bytes(whole[:start] + patch + whole[start + data.draw(st.integers(0, 4)) :])
    report = import_junit(LabelledFile("a", path))
    assert report.results or report.problems


def test_pytests_file_and_our_own_line_up_with_a_run(sandbox, merge, refusal):
    tests = """
        import pytest
        class TestOuter:
            class TestInner:
                @pytest.mark.parametrize("x", ["a.b::c/<d>"])
                def test_it(self, x): pass
        @pytest.mark.xfail
        def test_known(): assert 0
    """
    sandbox.write({"tests/test_x.py": tests, "tests/test_broken.py": "import nowhere"})
    ours = sandbox.run()
    stock = [sys.executable, "-m", "pytest", "--junitxml=stock.xml", "--continue-on-collection-errors"]
    subprocess.run(stock, cwd=sandbox.root, env=sandbox.environment(), check=False)
    _, matrix = merge("out", "stock=stock.xml", "again=out/junit.xml")
    assert states(matrix, "stock") == states(matrix, "again") == ours.states
    assert len(ours.states) == 3
    assert "label the file cpu-junit" in refusal("matrix", "out", "cpu=stock.xml")


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("a.xml", "write LABEL=a.xml"),
        ("=a.xml", "no LABEL=FILE.xml"),
        ("b200=", "no LABEL=FILE.xml"),
        ("b200=results/junit.xml", "pass another --out"),
    ],
)
def test_a_wrong_input_is_refused_and_kept(sandbox, refusal, word, cause):
    sandbox.write({"a.xml": suite(GOOD), "results/junit.xml": suite(GOOD)})
    assert cause in refusal("matrix", word)
    assert sandbox.lines("results/junit.xml") == [suite(GOOD)]
