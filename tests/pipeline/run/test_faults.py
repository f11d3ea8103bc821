"""Faults that make stock tools lose results. Each gives one named bad item, and every other test reports."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from pipeline.support.sandbox import is_alive

ODD_IDS = ["a::b", "[x]", "a/b", "<b>&amp;", 'it\'s "q"', "two words", "[/red] | `x` *y*"]

IN_TESTS = {
    "test_crash.py": """
        import ctypes, os, signal, subprocess, sys, pytest

        def test_before(): pass
        def test_segfault():
            open("segfault-runs", "a").write("run\\n")
            print("last words")
            ctypes.string_at(0)
        def test_sigkill(): os.kill(os.getpid(), signal.SIGKILL)
        def test_sigterm(): os.kill(os.getpid(), signal.SIGTERM)
        def test_failure(): assert 1 == 2
        def test_exit_zero(): os._exit(0)
        def test_pytest_exit(): pytest.exit("bye", returncode=0)
        def test_keyboard_interrupt(): raise KeyboardInterrupt
        def test_daemon():
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open("daemon-pid", "w").write(str(daemon.pid))
        def test_segfault_with_a_child():
            if os.fork() == 0: signal.pause()
            ctypes.string_at(0)
        def test_after(): pass
    """,
    "test_phases.py": """
        import pytest

        @pytest.fixture
        def bad_teardown():
            yield
            raise OSError("in teardown")

        def test_fails_twice(bad_teardown): assert False, "in the call"
        def test_skips(bad_teardown): pytest.skip("never mind")
        @pytest.mark.xfail(reason="known")
        def test_xfail(): assert False
    """,
    "test_loud.py": """
        def test_output():
            print("HEAD" + "x" * 50_000_000 + "TAIL")
            assert False
        def test_message(): raise ValueError("HEAD" + "y" * 5_000_000 + "TAIL")
        def test_escapes(): raise ValueError("\\x1b[2J\\x00\\ud800 ``` </failure>\\n::error::forged")
    """,
    "test_ids.py": f"""
        import pytest

        @pytest.mark.parametrize("name", {ODD_IDS!r})
        def test_odd(name): assert "red" not in name
    """,
    "test_import_error.py": "import no_such_module",
    "test_import_segfault.py": "import ctypes; ctypes.string_at(0)",
    "test_import_exit.py": "import os; os._exit(0)",
    "test_import_skip.py": "import pytest; pytest.skip('not today', allow_module_level=True)",
    "broken/conftest.py": "raise RuntimeError('in a conftest')",
    "broken/test_hidden.py": "def test_hidden(): pass",
}


@pytest.fixture(scope="module")
def faults(new_sandbox):
    """One worker meets every crash, which is more than xdist would restart it for."""
    return new_sandbox().write(IN_TESTS).run("--", "--dist", "loadfile")


def test_each_fault_has_its_state_and_the_rest_pass(faults):
    assert faults.code == 1
    assert {test: state for test, state in faults.states.items() if "test_odd" not in test} == {
        "test_crash.py::test_before": "passed",
        "test_crash.py::test_segfault": "crashed",
        "test_crash.py::test_sigkill": "crashed",
        "test_crash.py::test_sigterm": "crashed",
        "test_crash.py::test_failure": "failed",
        "test_crash.py::test_exit_zero": "crashed",
        "test_crash.py::test_pytest_exit": "crashed",
        "test_crash.py::test_keyboard_interrupt": "crashed",
        "test_crash.py::test_daemon": "passed",
        "test_crash.py::test_segfault_with_a_child": "crashed",
        "test_crash.py::test_after": "passed",
        "test_phases.py::test_fails_twice": "error",
        "test_phases.py::test_skips": "error",
        "test_phases.py::test_xfail": "xfailed",
        "test_loud.py::test_output": "failed",
        "test_loud.py::test_message": "failed",
        "test_loud.py::test_escapes": "failed",
        "test_import_error.py": "error",
        "test_import_segfault.py": "crashed",
        "test_import_exit.py": "crashed",
        "test_import_skip.py": "skipped",
        "broken": "error",
    }


def test_a_crash_runs_once_and_keeps_its_signal_output_and_stack(faults):
    cell = faults.cells["test_crash.py::test_segfault"]
    assert "SIGSEGV" in cell["message"]
    assert "last words" in cell["output"]
    assert "in test_segfault" in cell["output"]
    assert (faults.out.parent / "segfault-runs").read_text() == "run\n"


def test_two_failing_phases_make_one_cell_with_both_messages(faults):
    message = faults.cells["test_phases.py::test_fails_twice"]["message"]
    assert "in the call" in message
    assert "in teardown" in message


@pytest.mark.parametrize(("test", "key", "size"), [("output", "output", 50e6), ("message", "message", 5e6)])
def test_huge_text_is_whole_only_in_the_log(faults, test, key, size):
    name = f"test_loud.py::test_{test}"
    assert "HEAD" in faults.cells[name][key]
    assert "TAIL" in faults.cells[name][key]
    assert len(faults.log(name)) > size
    assert (faults.out / "junit.xml").stat().st_size < 500_000


def test_odd_ids_survive_the_junit_files(faults):
    ids = {f"test_ids.py::test_odd[{name}]" for name in ODD_IDS}
    assert ids <= set(faults.states)
    recorded = ElementTree.parse(faults.out / "junit.xml").findall(".//property[@name='nodeid']")
    assert sorted(node.get("value") for node in recorded) == sorted(faults.states)


def test_a_tests_text_stays_text_in_the_terminal(faults):
    assert "test_odd[[/red] | `x` *y*]" in faults.stdout
    assert "\\x1b[2J\\x00" in faults.stdout
    assert "\x1b" not in faults.stdout
    assert not any(line.lstrip().startswith("::") for line in faults.stdout.splitlines())


def test_other_tools_see_the_run_as_failed(faults):
    verify = [sys.executable, "-m", "junitparser", "verify", faults.out / "junit.xml"]
    assert subprocess.run(verify, capture_output=True).returncode == 1


def test_not_even_a_daemon_outlives_the_run(faults):
    assert not is_alive((faults.out.parent / "daemon-pid").read_text())


HANGS = {
    "test_hang.py": """
        import ctypes, os, signal, time, pytest

        def deadlock(library):
            mutex = ctypes.create_string_buffer(64)
            library.pthread_mutex_lock(mutex)
            library.pthread_mutex_lock(mutex)

        @pytest.fixture
        def stuck_teardown():
            yield
            deadlock(ctypes.PyDLL(None))

        def test_holding_the_gil(): deadlock(ctypes.PyDLL(None))
        def test_without_the_gil(): deadlock(ctypes.CDLL(None))
        def test_after_failing(stuck_teardown): assert False
        def test_frozen(): os.kill(os.getpid(), signal.SIGSTOP)
        def test_fine(): pass
        def test_fake_clock(monkeypatch, request):
            monkeypatch.setattr(time, "monotonic", lambda: 1e12)
            request.addfinalizer(lambda: time.sleep(0.1))
            assert False
        @pytest.mark.timeout(100)
        def test_allowed_longer(): time.sleep(2.5)
    """,
}


@pytest.fixture(scope="module")
def hangs(new_sandbox):
    return new_sandbox().write(HANGS).run("--timeout", 2, workers=3)


@pytest.mark.parametrize("name", ["test_holding_the_gil", "test_without_the_gil", "test_after_failing"])
def test_a_deadlock_is_a_timeout_with_its_stack(hangs, name):
    cell = hangs.cells[f"test_hang.py::{name}"]
    assert cell["state"] == "timeout"
    assert "in deadlock" in cell["message"]


def test_a_process_that_cannot_end_itself_is_killed_from_outside(hangs):
    assert hangs.states["test_hang.py::test_frozen"] == "timeout"
    assert hangs.matrix["columns"]["cpu"]["counts"] == {"timeout": 4, "failed": 1, "passed": 2}


@pytest.mark.parametrize(
    ("fault", "states"),
    [
        ("os.abort()", {"test_a.py::TestBad": "crashed", "test_a.py::TestFine::test": "passed"}),
        ("'PYTEST_XDIST_WORKER' in os.environ and 1 / 0", {"test_a.py::TestBad": "error"}),
        ("'PYTEST_XDIST_WORKER' in os.environ and os.abort()", {"(test process)": "crashed"}),
    ],
    ids=["crash", "error in a worker alone", "crash in a worker alone"],
)
def test_a_class_that_cannot_be_collected_is_red(sandbox, fault, states):
    source = f"""
        import os
        class TestBad:
            def pytest_generate_tests(self, metafunc): {fault}
            def test(self): pass
        class TestFine:
            def test(self): pass
    """
    outcome = sandbox.write({"test_a.py": source}).run()
    assert (outcome.code, outcome.states) == (1, outcome.states | states)


def test_a_hang_on_import_costs_only_that_file(sandbox):
    sandbox.write({"test_stuck.py": "import time; time.sleep(600)", "test_fine.py": "def test_fine(): pass"})
    outcome = sandbox.configure("startup_timeout = 3").run()
    assert outcome.states == {"test_stuck.py": "timeout", "test_fine.py::test_fine": "passed"}


@pytest.mark.parametrize(
    ("file", "fault", "state"),
    [
        ("library.py", "atexit.register(os.abort)", "crashed"),
        ("library.py", "atexit.register(time.sleep, 600)", "timeout"),
        ("conftest.py", "'PYTEST_XDIST_WORKER' in os.environ or atexit.register(os.abort)", "crashed"),
        ("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 1", "error"),
    ],
    ids=["worker crashes", "worker hangs", "controller crashes", "a plugin fails the session"],
)
def test_a_fault_at_exit_is_one_named_item(sandbox, file, fault, state):
    sandbox.write({"library.py": ""} | {file: f"import atexit, os, time\n{fault}\n"})
    sandbox.write({"test_a.py": "import library\ndef test_one(): pass\ndef test_two(): pass"})
    outcome = sandbox.run("--timeout", 2, workers=2)
    assert outcome.code == 1
    assert outcome.states == {
        "(test process)": state,
        "test_a.py::test_one": "passed",
        "test_a.py::test_two": "passed",
    }


def test_a_file_that_kills_only_workers_does_not_restart_them_forever(sandbox):
    fickle = "import os\nif 'PYTEST_XDIST_WORKER' in os.environ: os.abort()\ndef test_lost(): pass"
    outcome = sandbox.write({"test_fickle.py": fickle, "test_fine.py": "def test_fine(): pass"}).run()
    assert outcome.states == {
        "test_fickle.py": "crashed",
        "test_fickle.py::test_lost": "missing",
        "test_fine.py::test_fine": "passed",
    }


@pytest.mark.parametrize(
    ("fault", "state", "cause"),
    [
        ("import nowhere", "error", "No module named 'nowhere'"),
        ("import os; os.abort()", "crashed", "SIGABRT"),
    ],
)
def test_a_broken_root_conftest_is_red(sandbox, fault, state, cause):
    outcome = sandbox.write({"conftest.py": fault, "test_a.py": "def test_a(): pass"}).run()
    assert (outcome.code, outcome.states) == (1, {"(collection)": state})
    assert cause in outcome.cells["(collection)"]["message"]


def test_an_import_error_in_a_named_test_spares_the_others(sandbox):
    sandbox.write(
        {"test_a.py": "import no_such_module", "test_b.py": "def test_b(): pass\ndef test_c(): pass"}
    )
    outcome = sandbox.run("test_a.py::test_a", "test_b.py::test_b")
    assert outcome.states == {"test_a.py": "error", "test_b.py::test_b": "passed"}


def test_a_broken_conftest_in_a_named_folder_spares_the_other_paths(sandbox):
    sandbox.write({f"{folder}/test_{folder}.py": "def test_it(): pass" for folder in "abc"})
    sandbox.write({"a/conftest.py": "import no_such_module", "b/conftest.py": "import no_such_module"})
    sandbox.write({"c/conftest.py": "def pytest_addoption(parser): parser.addoption('--dtype')"})
    outcome = sandbox.run("a", "b/test_b.py::test_it", "c", "--", "--dtype=bf16")
    assert outcome.states == {"a": "error", "b": "error", "c/test_c.py::test_it": "passed"}


def test_a_shared_fixture_that_crashes_is_blamed_on_one_test(sandbox):
    suite = """
        import os, pytest

        @pytest.fixture(scope="session", params=["large", "small"])
        def model(request):
            if request.param == "large": os.abort()

        @pytest.mark.parametrize("number", range(4))
        def test_model(model, number): pass
        def test_other(): pass
    """
    outcome = sandbox.write({"test_a.py": suite}).run(workers=2)
    assert outcome.matrix["columns"]["cpu"]["counts"] == {"crashed": 1, "missing": 3, "passed": 5}
    (blamed,) = [test for test, state in outcome.states.items() if state == "crashed"]
    assert {cell["message"] for cell in outcome.cells.values() if cell["state"] == "missing"} == {
        f"no result: its fixture 'model' crashed or hung in {blamed}"
    }


def test_a_run_of_only_skips_is_incomplete(sandbox):
    outcome = sandbox.write({"test_a.py": "import pytest\ndef test_a(): pytest.skip('no')"}).run()
    assert (outcome.code, outcome.problems) == (3, "cpu: no test passed")


def test_a_test_whose_body_never_ran_has_not_passed(sandbox):
    outcome = sandbox.write({"test_a.py": "def test_a(): assert False"}).run("--", "--setup-only")
    assert (outcome.code, outcome.states) == (3, {"test_a.py::test_a": "missing"})


def test_an_empty_plan_is_incomplete_even_for_one_shard(sandbox):
    outcome = sandbox.run("--shards", 2, "--shard", 2)
    assert outcome.code == 3
    assert "no test was selected" in outcome.problems
    assert ElementTree.parse(outcome.out / "junit.xml").find(".//error") is not None


def test_maxfail_leaves_the_rest_missing(sandbox):
    tests = "import time\ndef test_a(): assert False\n" + "".join(
        f"def test_{n}(): time.sleep(0.2)\n" for n in range(20)
    )
    outcome = sandbox.write({"test_a.py": tests}).run("--", "-x")
    assert outcome.code == 1
    assert outcome.cells["test_a.py::test_19"]["message"] == "no result: pytest stopped at --maxfail"
