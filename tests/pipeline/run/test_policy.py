"""Skips, retries and known failures."""

import datetime

import pytest

from kernlane.config.settings import KnownFailure, Settings
from kernlane.config.targets import load_table
from kernlane.model.results import Result, State
from kernlane.run.policy import Policy

SKIPS = {
    "test_a.py": """
        import pytest

        def test_runs(): pass
        @pytest.mark.requires(gpu=True)
        def test_declared(): pass
        @pytest.mark.skipif(True, reason="just because")
        def test_undeclared(): pass
    """,
    "test_b.py": "import pytest; pytest.importorskip('no_such_module')",
}


def test_undeclared_skips_are_listed_apart(sandbox):
    outcome = sandbox.write(SKIPS).run()
    assert outcome.code == 0
    assert [test for test, cell in outcome.cells.items() if cell.get("undeclared_skip")] == [
        "test_a.py::test_undeclared",
        "test_b.py",
    ]
    assert outcome.matrix["ran_nowhere"] == [
        "test_a.py::test_declared",
        "test_a.py::test_undeclared",
        "test_b.py",
    ]
    assert "Skipped\n- cpu: needs a GPU" in outcome.stdout
    assert "Undeclared skips\n" in outcome.stdout


def test_a_setting_makes_undeclared_skips_bad(sandbox):
    assert sandbox.write(SKIPS).configure("fail-undeclared-skips = true").run().states == {
        "test_a.py::test_runs": "passed",
        "test_a.py::test_declared": "skipped",
        "test_a.py::test_undeclared": "failed",
        "test_b.py": "failed",
    }


def test_a_misspelt_need_stops_the_run(sandbox, refusal):
    sandbox.write({"test_a.py": "import pytest\n@pytest.mark.requires(memory_gb=4)\ndef test_a(): pass"})
    assert "test_a.py::test_a: requires has an unknown key 'memory_gb'; did you mean 'memory_gib'" in refusal(
        "run", "cpu"
    )


def test_the_setting_retries_unless_the_flag_says_otherwise(sandbox):
    test = "import os\ndef test_a():\n    if not os.path.exists('.tried'): os.mkdir('.tried'); assert False"
    sandbox.write({"test_a.py": test}).configure("retries = 1")
    assert sandbox.run().states == {"test_a.py::test_a": "flaky"}
    (sandbox.root / ".tried").rmdir()
    assert sandbox.run("--retries", 0).states == {"test_a.py::test_a": "failed"}


def test_retries_are_in_a_fresh_process_and_show_as_flaky(sandbox):
    suite = """
        import os

        poisoned = []

        def test_flaky():
            poisoned.append(True)
            open("tries", "a").write("try\\n")
            assert len(open("tries").readlines()) > 1, "first try"
            assert len(poisoned) == 1

        def test_broken():
            open("broken", "a").write("try\\n")
            assert False

        def test_known(): os.abort()
    """
    sandbox.write({"test_a.py": suite})
    sandbox.configure(
        'known_failures = [{test = "*::test_known", link = "https://example.com/7", expires = 2999-01-01}]'
    )
    outcome = sandbox.run("--retries", 2)
    assert outcome.states == {
        "test_a.py::test_flaky": "flaky",
        "test_a.py::test_broken": "failed",
        "test_a.py::test_known": "xfailed",
    }
    assert "first try" in outcome.cells["test_a.py::test_flaky"]["message"]
    assert (len(sandbox.lines("tries")), len(sandbox.lines("broken"))) == (2, 3)


def test_neither_a_flaky_test_nor_a_known_failure_counts_towards_maxfail(sandbox):
    suite = """
        import os

        def test_known(): assert False
        def test_flaky():
            if not os.path.exists("tried"):
                open("tried", "w")
                assert False
        def test_last(): pass
    """
    sandbox.configure('known_failures = [{test = "*::test_known", link = "LINK", expires = 2999-01-01}]')
    outcome = sandbox.write({"test_a.py": suite}).run("--retries", 1, "--", "-x")
    assert outcome.matrix["columns"]["cpu"]["counts"] == {"flaky": 1, "xfailed": 1, "passed": 1}


TODAY = datetime.date(2030, 6, 1)


@pytest.mark.parametrize(
    ("scope", "state", "remark"),
    [
        ({}, State.XFAILED, "known failure until 2030-06-01: LINK"),
        ({"target": "H100", "stack": "cu130"}, State.XFAILED, "LINK"),
        ({"test": "tests/test_a.py::test_x[1]"}, State.XFAILED, "LINK"),
        ({"test": "tests/"}, State.XFAILED, "LINK"),
        ({"test": "tests/test_a.py::test_"}, State.FAILED, ""),
        ({"test": "tests/test_a.py::test_x[2]"}, State.FAILED, ""),
        ({"target": "h200"}, State.FAILED, ""),
        ({"stack": "cu132"}, State.FAILED, ""),
        ({"expires": datetime.date(2030, 5, 31)}, State.FAILED, "expired on 2030-05-31: LINK"),
    ],
)
def test_a_known_failure_holds_only_within_its_scope(scope, state, remark):
    known = KnownFailure(**{"test": "tests/test_a.py::test_x", "link": "LINK", "expires": TODAY} | scope)
    policy = Policy(Settings(known_failures=(known,)), load_table().find("h100"), TODAY)
    judged = policy.judge(Result("tests/test_a.py::test_x[1]", State.FAILED))
    assert judged.state is state
    assert remark in judged.message if remark else not judged.message
    assert policy.judge(Result(judged.id, State.MISSING)).state is State.MISSING
    assert policy.judge(Result(judged.id, State.PASSED)).state is State.PASSED
