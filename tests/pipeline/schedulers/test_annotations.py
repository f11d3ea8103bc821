"""What a matrix puts on a run's page at GitHub."""

import pytest

from kernlane.model.matrix import Column, Matrix
from kernlane.model.results import Result, State
from kernlane.model.timings import Benchmark, BenchmarkRow
from kernlane.model.trends import Change, Trend
from kernlane.schedulers.github.annotations import annotate


def matrix_of(*results, **more):
    cells = {result.id: result for result in results}
    return Matrix((Column("b200", None, cells), Column("h100", None, cells)), **more)


def test_each_cause_has_one_annotation_within_the_runners_limits():
    many = [Result(f"a.py::test[{n}]", State.FAILED, message="x\n" * 9000, repro="again") for n in range(40)]
    others = [Result(f"b.py::test_{name}", State.FAILED, message=f"bad {name}") for name in "abcdefghij"]
    flaky = [Result(f"c.py::test[{number}]", State.FLAKY) for number in range(40)]
    crash = Result("z.py::test", State.CRASHED, message="boom")
    annotations = annotate(matrix_of(*many, *others, *flaky, crash, problems=("lost",)))
    assert [annotation.level for annotation in annotations] == ["error"] * 9 + ["warning"] * 9
    titles = [annotation.title for annotation in annotations]
    assert titles[:2] == ["2 crashed on b200, h100: boom", "80 failed on b200, h100: x"]
    assert titles[7:9] == ["And 5 more, in the report", "Incomplete"]
    assert annotations[1].message.endswith("\n\nagain")
    assert annotations[7].message.endswith("2 failed on b200, h100: bad j")
    assert max(len(annotation.message) for annotation in annotations) <= 4096


def test_a_red_that_is_no_tests_is_annotated_too():
    benchmark = Benchmark("H100", (BenchmarkRow("decode", error="wrong"),))
    changes = [Change(Trend.SLOWER, "H100", "conv", "by 9%", is_bad) for is_bad in (True, False)]
    annotations = annotate(matrix_of(benchmarks=(benchmark,), changes=changes))
    assert [a.message for a in annotations] == ["H100: decode: wrong", "H100: conv: slower: by 9%"]


@pytest.mark.parametrize(
    ("test", "text", "line"),
    [
        ("t/a.py::test", "t/a.py:3: in test\nt/a.py:7: \nlib/t/a.py:9: Error", "7"),
        ("t/a.py", 'Traceback:\n  File "/w/t/a.py", line 3, in <module>\n  File "t/a.py", line 7, in f', "7"),
        (
            "t/a.py::test",
            '(most recent call first):\n  File "/w/t/a.py", line 7\n  File "t/a.py", line 3',
            "7",
        ),
        ("t/a.py::test", "was killed", None),
    ],
)
def test_an_annotation_is_at_the_innermost_line_of_the_tests_file(test, text, line):
    (annotation,) = annotate(matrix_of(Result(test, State.CRASHED, message="boom", output=text)))
    assert (annotation.place["file"], annotation.place.get("line")) == ("t/a.py", line)
    assert annotation.message.endswith(f"boom\n\n{text}")
