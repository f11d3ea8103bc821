"""Which bad results share a cause, and what pattern sets them apart from the passes."""

import itertools
import json
import random

import pytest

from kernlane.cli import main
from kernlane.model.matrix import Column, Matrix
from kernlane.model.results import Result, State
from kernlane.model.stacks import without_harness
from kernlane.report.causes import analyse
from kernlane.report.markdown import render_markdown
from kernlane.report.summary import summarise

TRITON = "/opt/lib/python3.11/site-packages/triton/compiler/compiler.py"


def raised(words, *frames):
    """As `--tb=short` writes it, with the outermost frame first."""
    return "\n".join([words, "", *(f"{frame}\n    call()" for frame in frames), f"E   {words}"])


def marked(*lines):
    """An error of several lines."""
    return "\n".join([lines[0], "", "k.py:5: in launch", *(f"E   {line}" for line in lines)])


def wrapped(first):
    chain = "The above exception was the direct cause of the following exception:"
    return f"E: no launch\n\nE   {first}\n\n{chain}\n\nk.py:5: in launch\nE   E: no launch"


def dump(*threads):
    blocks = (f'{name} 0x01 (most recent call first):\n  File "/w/k/a.py", line {at}' for name, at in threads)
    return "\n\n".join(blocks)


def causes_of(*results):
    return analyse(Matrix((Column("b200", None, {result.id: result for result in results}),))).causes


def two_causes(one, other, output=("", "")):
    """Of failures in two test functions."""
    pairs = zip("ab", (one, other), output, strict=True)
    return causes_of(*(Result(f"t.py::test_{n}", State.FAILED, 0, m, out) for n, m, out in pairs))


@pytest.mark.parametrize(
    ("one", "other", "summary"),
    [
        ("Need 262144, have 232448", "Need 524,288, have 232448", "Need …, have 232448"),
        ("off by 1.5e-03 at (1, 2)", "off by -7 at (1, 2, 3)", "off by … at (…)"),
        ("no 2.00 GiB for <A at 0x7fab>", "no 20 MiB for <A at 0x7e01>", "no … for <A at …>"),
        ("no /tmp/tmpab/k.so", "no /tmp/tmpzq/k.so", "no …"),
        ("got torch.float16", "got torch.bfloat16", "got …"),
        ("got bfloat16", "got fp32", "got …"),
        ("got [ 0.5  -1. ] here", "got [2.] here", "got […] here"),
        (*(raised(f"assert '{text}' == 'a'", "k.py:5: in f") for text in "bc"), "assert '…' == 'a'"),
        (*(marked("AssertionError: ", "Not equal", row) for row in "ab"), "AssertionError: Not equal"),
        (marked("E: off by", "[1, 2]"), marked("E: off by"), "E: off by"),
        (wrapped("KeyError: 1"), wrapped("KeyError: 2"), "E: no launch"),
        ("ran out of memory, and was run again alone\nboom", "boom", "boom"),
        (
            raised("E: full", "t.py:1: in test_a", "k.py:5: in launch", f"{TRITON}:400: in load"),
            raised("E: full", "t.py:9: in test_b", "k.py:5: in launch", f"{TRITON}:417: in load"),
            "E: full",
        ),
        (
            raised("assert [1, 2] == [3]", "k.py:5: in launch"),
            raised("assert [1, 2] == [tensor(...)]", "k.py:5: in launch"),
            "assert [1, 2] == […",
        ),
        (
            raised("ModuleNotFoundError: No module named 'fla'", "a.py:1: in <module>"),
            raised("ModuleNotFoundError: No module named 'fla'", "b.py:4: in <module>"),
            "ModuleNotFoundError: No module named 'fla'",
        ),
        (
            *(raised("AssertionError: off", f"t.py:{n}: in test", "u.py:5: in assert_close") for n in (1, 2)),
            "AssertionError: off",
        ),
    ],
    ids=range(16),
)
def test_what_varies_does_not_split_a_cause(one, other, summary):
    assert [cause.summary for cause in two_causes(one, other)] == [summary]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("ValueError: no", "TypeError: no"),
        ("CUDA error: illegal address", "CUDA error: misaligned address"),
        ("failed with code 700", "failed with code 719"),
        ("max error 0.5", "max error nan"),
        ("assert False", "assert False"),
        ("the script exited with code 1", "the script exited with code 1"),
        ("ImportError: No module named 'fa2'", "ImportError: No module named 'fa3'"),
        (raised("E: no", "k.py:5: in f"), raised("E: no", "k.py:6: in f")),
        tuple(raised("E: full", f"{name}.py:5: in launch", f"{TRITON}:400: in load") for name in "ab"),
        tuple(raised("AssertionError: off", f"{n}.py:1: in test", "u.py:5: in assert_close") for n in "ab"),
        tuple(f"CompilationError: at 1:2:\n\nE   CompilationError: at 1:2:\nE   {why}" for why in "ab"),
        tuple(f"boom\n\tat org.junit.Assert.fail(Assert.java:9)\n\tat a.B.c(B.java:{n})" for n in (1, 2)),
        tuple(f"boom\n    at Object.<anonymous> (/w/a.test.js:{n}:3)" for n in (1, 2)),
    ],
    ids=range(13),
)
def test_distinct_faults_stay_apart(one, other):
    assert len(two_causes(one, other)) == 2


def test_errors_that_begin_alike_are_told_apart_by_what_follows_or_led_to_them():
    causes = two_causes(marked("E: no build", "no such op"), marked("E: no build", "no registers"))
    assert [cause.summary for cause in causes] == ["E: no build (no such op)", "E: no build (no registers)"]
    causes = two_causes(wrapped("KeyError: 'x'"), wrapped("OSError: gone"))
    assert [c.summary for c in causes] == ["E: no launch (KeyError: 'x')", "E: no launch (OSError: gone)"]


def test_a_group_of_errors_has_a_place():
    groups = (f'ExceptionGroup: many\n  |   File "/w/k/a.py", line {line}, in f' for line in (1, 2))
    assert [cause.example.signature.place for cause in two_causes(*groups)] == ["k/a.py:1", "k/a.py:2"]


@pytest.mark.parametrize(
    ("words", "summary"),
    [
        ("assert False", "assert allclose(a, b)"),
        ("AssertionError: assert tensor(False, device='cuda:0')", "assert allclose(a, b)"),
        ("AssertionError", "assert allclose(a, b)"),
        ("assert 1 == 2", "assert 1 == 2"),
    ],
)
def test_an_assert_that_gives_no_reason_is_named_by_its_statement(words, summary):
    message = raised(words, "t.py:1: in test").replace("call()", "assert allclose(a, b)")
    assert [cause.summary for cause in two_causes(message, message)] == [summary]


def test_a_crash_is_placed_in_its_own_thread_and_a_hang_at_no_one_line():
    killed, hung = "the test process was killed by SIGSEGV", "still running after 5 s"
    dumps = [dump(("Current thread", "3 in f"), ("Thread", f"{line} in g")) for line in (7, 8)]
    assert [cause.example.signature.place for cause in two_causes(killed, killed, dumps)] == ["k/a.py:3"]
    assert len(two_causes(killed, killed, [dump(("Current thread", f"{n} in f")) for n in (3, 4)])) == 2
    assert len(two_causes(*(f"{hung}\n\n{dump(('Thread', f'{n} in f'))}" for n in (3, 4)))) == 1


def test_only_the_harnesss_frames_are_left_out():
    own, harness = (
        '  File "/w/a.py", line 1, in f\n    g()\n',
        '  File "/v/pluggy/_hooks.py", line 5, in h\n    i()\n',
    )
    assert without_harness(f"{harness}{own}{harness}Error") == f"{own}Error"
    assert without_harness("/v/_pytest/python.py:5: in f\n    g()\na.py:1: in h") == "a.py:1: in h"


def grid(is_bad, cards=("b200",), **axes):
    cases = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    named = {f"t.py::test[{number}]": case for number, case in enumerate(cases)}
    planned = {test: "\n".join(f"{n}={v}" for n, v in case.items()) for test, case in named.items()}

    def results(card):
        states = {
            test: State.FAILED if is_bad(card=card, **case) else State.PASSED for test, case in named.items()
        }
        return {test: Result(test, state, message="boom") for test, state in states.items()}

    columns = tuple(Column(card, None, results(card), parameters=planned) for card in cards)
    return analyse(Matrix(columns)).causes, named


@pytest.mark.parametrize(
    ("is_bad", "scope"),
    [
        (lambda card, d, **_: card == "b200" and d >= 128, "d in (128, 256), b200 only"),
        (lambda d, kind, **_: d == 64 and kind == "b", "d = 64 and kind = b, on b200, h100"),
        (lambda n, **_: n > 9, "n >= 10, on b200, h100"),
        (lambda n, **_: 3 < n < 12, "4 <= n <= 11, on b200, h100"),
        (lambda n, **_: n != 8, "n != 8, on b200, h100"),
        (lambda card, **_: card == "h100", "h100 only"),
        (
            lambda card, d, **_: d > (128 if card == "h100" else 64),
            "d in (128, 256) on b200; d = 256 on h100",
        ),
        (lambda d, kind, **_: (d == 64) != (kind == "a"), "on b200, h100"),
        (lambda n, **_: n % 2, "on b200, h100"),
    ],
    ids=range(9),
)
def test_the_simplest_pattern_is_found(is_bad, scope):
    (cause,), _ = grid(is_bad, ("b200", "h100"), d=[256, 128, 64], kind="ab", n=range(20))
    assert cause.scope == scope


@pytest.mark.parametrize("seed", range(40))
def test_a_pattern_holds_for_every_failure_and_for_no_pass(seed):
    dice = random.Random(seed)
    axes = {name: range(dice.randint(2, 9)) for name in "abc"}
    box = {name: dice.sample(values, dice.randint(1, len(values))) for name, values in axes.items()}
    stray = {name: dice.choice(values) for name, values in axes.items()} if seed % 2 else None

    def is_bad(card, **case):
        return all(case[name] in box[name] for name in box) or case == stray

    (cause,), cases = grid(is_bad, **axes)
    rule = cause.pattern.replace(" = ", " == ")
    if not stray and 3 <= len(cause.cells) < len(cases):
        assert rule
    assert not rule or all(eval(rule, {}, case) == is_bad("b200", **case) for case in cases.values())


def test_the_example_is_the_smallest_case():
    (cause,), cases = grid(lambda t, d, **_: t * d > 2000, t=[1000, 100, 9], d=[256, 64])
    assert cases[cause.example.result.id] == {"t": 9, "d": 256}


def test_the_repeats_of_one_cause_push_no_other_out_of_the_markdown():
    words = ["".join(letters) for letters in itertools.product("ghijklmn", repeat=3)]
    long = [Result(f"z.py::test_{word}", State.FAILED, message=f"bad {word}\n{'x' * 5000}") for word in words]
    repeats = [Result(f"a.py::test[{n}]", State.CRASHED, message="boom") for n in range(3000)]
    page = render_markdown(summarise(Matrix((Column("b200", None, {r.id: r for r in repeats + long}),))))
    assert all(f"- 1 failed: bad {word}\n" in page for word in words)
    assert (page.count("crashed: boom"), len(page.encode()) < 2**20) == (1, True)


SUITE = """
    import pytest

    def launch(size):
        raise RuntimeError(f"out of resource: shared memory, Required: {size}")

    @pytest.fixture
    def cache():
        launch(1)

    @pytest.mark.parametrize("shift", [-1, 1e-05, 7])
    @pytest.mark.parametrize("head_dim", [256, 64, 128])
    def test_attention(head_dim, shift):
        if head_dim > 64:
            launch(head_dim * 2048)

    def test_other(cache): pass
"""


def test_pytests_own_junit_gives_causes_and_the_names_of_parameters(sandbox, monkeypatch):
    sandbox.write({"test_a.py": SUITE, "test_b.py": "import absent"})
    sandbox.finish(sandbox.python("-m", "pytest", "--junitxml=a.xml", "--continue-on-collection-errors"))
    monkeypatch.chdir(sandbox.root)
    assert main(["matrix", "b200=a.xml"]) == 1
    found = json.loads((sandbox.root / "results/matrix.json").read_text())["causes"]
    assert [(cause["summary"], cause["count"], cause["pattern"]) for cause in found] == [
        ("RuntimeError: out of resource: shared memory, Required: …", 7, ""),
        ("ModuleNotFoundError: No module named 'absent'", 1, ""),
    ]
    sandbox.finish(sandbox.python("-m", "pytest", "--junitxml=a.xml", "test_a.py::test_attention"))
    main(["matrix", "b200=a.xml"])
    (cause,) = json.loads((sandbox.root / "results/matrix.json").read_text())["causes"]
    assert (cause["pattern"], cause["place"]) == ("head_dim in (128, 256)", "test_a.py:4")
