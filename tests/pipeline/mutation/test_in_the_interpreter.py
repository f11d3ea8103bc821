"""One run over small kernels, in which a mutant meets each fate."""

from types import SimpleNamespace

import pytest

from kernlane.mutation.sites import KernelFile

FILES = {
    "kernels.py": """
        import triton, triton.language as tl

        @triton.jit
        def copy(x, y, n, NEGATE: tl.constexpr):
            lanes = tl.arange(0, 4)
            inside = lanes < n
            values = tl.load(x + lanes, inside)
            if NEGATE:
                values = -values
            tl.debug_barrier()
            tl.store(y + lanes, values, inside)

        @triton.jit
        def wait(x, n):
            turns = n * 0
            while turns != n:
                turns += 1
            tl.store(x, turns)

        @triton.jit
        def sign(x, n):
            is_negative = n < 0  # <script>
            tl.store(x + tl.arange(0, 3 + 1), is_negative.to(tl.int64))
    """,
    "test_a.py": """
        import os, signal, torch
        from kernels import copy, sign, wait

        def test_copy():
            y = torch.zeros(3)
            copy[(1,)](torch.ones(4)[:3], y, 3, False)
            assert y.tolist() == [1, 1, 1]

        def test_wait():
            if signal.getitimer(signal.ITIMER_PROF)[0]:
                signal.setitimer(signal.ITIMER_PROF, 1.5)  # Shorten the limit, if there is one.
            wait[(1,)](x := torch.zeros(1), 2)
            if x != 2:
                os.kill(os.getpid(), signal.SIGKILL)

        def test_sign():
            sign[(1,)](x := torch.zeros(4), -5)
            assert x.all()
    """,
}


@pytest.fixture(scope="module")
def run(new_sandbox, mutate):
    project = new_sandbox().write(FILES)
    (cast,) = (m for m in KernelFile.read(project.root, "kernels.py").mutants() if m.kind == "narrower index")
    accepted = f"[[accept]]\nmutants = ['{cast.id}', 'gone-123456']\nreason = 'It is 0 or 1.'"
    outcome, report = mutate(project.write({"accepted-mutants.toml": accepted}), "cpu")
    mutants = {(m["line"], m["kind"]): m for m in [*report["mutants"], *report["not_compiled"]]}
    return SimpleNamespace(project=project, outcome=outcome, report=report, mutants=mutants)


@pytest.mark.parametrize(
    ("line", "kind", "state", "reason"),
    [
        (11, "lost update", "caught", "assert [0.0, 0.0, 0.0] == [1, 1, 1]"),
        (7, "dropped mask", "caught", "bounds: out of bounds in copy at kernels.py:7"),
        (17, "lost update", "caught", "the test hung"),
        (18, "lost update", "caught", "SIGKILL"),
        (22, "off by one", "survived", ""),
        (9, "flipped sign", "unreached", "no test reaches this line"),
        (10, "removed barrier", "unreached", "only a card"),
        (23, "narrower index", "accepted", "It is 0 or 1."),
        (23, "off by one", "not compiled", "power of 2"),
    ],
)
def test_a_mutants_fate(run, line, kind, state, reason):
    assert run.mutants[line, kind]["state"] == state
    assert reason in run.mutants[line, kind]["reason"]


def test_only_the_tests_that_reach_a_line_run(run):
    assert run.mutants[22, "off by one"]["tests_run"] == 1
    assert run.mutants[7, "dropped mask"]["test"] == "test_a.py::test_copy"


def test_a_survivor_makes_the_run_red_and_is_shown_with_its_replay(run):
    assert (run.outcome.code, run.report["verdict"]) == (1, "red")
    assert "| - is_negative = n < 0  # <script>\n  | + is_negative = n <= 0" in run.outcome.stdout
    assert run.mutants[22, "off by one"]["replay"] in run.outcome.stdout


def test_the_score_counts_only_what_was_caught_or_survived(run):
    assert {each["kernel"]: each["score"] for each in run.report["kernels"]} == {
        "copy": 1,
        "wait": 1,
        "sign": 0.5,
    }
    assert {mutant["state"] for mutant in run.report["mutants"]} == {
        *("caught", "survived", "unreached", "accepted")
    }


def test_an_acceptance_that_names_no_mutant_is_noted(run):
    (note,) = run.report["notes"]
    assert note.startswith("gone-123456 is accepted, but no longer exists")


def test_the_page_has_the_source_as_text(run):
    page = (run.outcome.out / "mutants.html").read_text()
    assert '<details id="kernels.py:22" open>' in page
    assert "n &lt;= 0  # &lt;script&gt;" in page
    assert "<script" not in page


def test_a_matrix_takes_the_survivors_and_not_the_run_with_no_mutant(run, sandbox):
    sandbox.write({"other-tool/mutants.json": "[]"})
    matrix = sandbox.kernlane("matrix", run.outcome.out, "other-tool").matrix
    assert [change["subject"] for change in matrix["changes"]] == ["kernels.py::sign"]
    assert (matrix["verdict"], matrix["columns"]) == ("red", {})
    assert matrix["problems"] == [f"{sandbox.root / 'other-tool'} holds no run"]


@pytest.mark.parametrize(("wanted", "state"), [("1", "caught"), ("barriers.call_count", "unreached")])
def test_a_replay_tries_a_fault_that_only_a_card_or_a_probe_can_show(run, sandbox, mutate, wanted, state):
    probe = f"""
        import torch
        from unittest import mock
        from kernels import copy

        def test_barriers():
            with mock.patch("triton.runtime.interpreter.InterpreterBuilder.create_barrier") as barriers:
                copy[(1,)](torch.ones(4), torch.ones(4), 4, False)
            assert barriers.call_count == {wanted}
    """
    project = sandbox.write({"kernels.py": FILES["kernels.py"], "test_a.py": probe})
    barrier = run.mutants[10, "removed barrier"]["id"]
    _, report = mutate(project, "cpu", "--only", barrier, report="replay/mutants.json")
    assert [mutant["state"] for mutant in report["mutants"]] == [state]


def test_the_source_is_left_as_it_was(run, sandbox):
    assert run.project.lines("kernels.py") == sandbox.write(FILES).lines("kernels.py")
