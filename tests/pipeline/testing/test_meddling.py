"""A test that mocks, forks or closes things is judged as pytest judges it, and harms no other."""

import gc

import pytest

from pipeline.support.sandbox import H100, fake_gpus

MOCKED = {
    "path": 'mock.patch("pathlib.Path.open", mock.mock_open(read_data="x"))',
    "open": 'mock.patch("builtins.open", mock.mock_open(read_data="x"))',
    "stat": 'mock.patch("pathlib.Path.stat", side_effect=OSError)',
    "os": 'mock.patch.multiple("os", **{name: mock.Mock() for name in ["open", "write", "dup2", "_exit"]})',
    "json": 'mock.patch("json.dumps")',
    "stdout": 'mock.patch("sys.stdout", object())',
    "files": "Patcher()",
    "torch": 'mock.patch.dict("sys.modules", torch=mock.MagicMock())',
    "stub": 'mock.patch.dict("sys.modules", torch=type(pytest)("torch"))',
}
UNDER_A_MOCK = """
    import pytest
    from unittest import mock
    from pyfakefs.fake_filesystem_unittest import Patcher

    @pytest.fixture(scope="module", autouse=True)
    def mocked():
        with {}: yield
    def test_first(): pass
    def test_fails():
        print("what it printed")
        assert False
    def test_last(): pass
"""
MEDDLING = {
    "test_streams.py": """
        import io, os, sys, pytest

        DEEDS = {
            "close": lambda: sys.stdout.close(),
            "detach": lambda: sys.stderr.detach(),
            "delete": lambda: delattr(sys, "stdout"),
            "recode": lambda: sys.stdout.reconfigure(encoding="ascii"),
            "replace": lambda: setattr(sys, "stdout", io.StringIO()),
            "wrap": lambda: setattr(sys, "stdout", io.TextIOWrapper(sys.stdout.buffer)),
            "redirect": lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 1),
        }
        @pytest.mark.parametrize("role", ["does", "follows"])
        @pytest.mark.parametrize("deed", DEEDS)
        def test_it(deed, role):
            if role == "does":
                DEEDS[deed]()
            else:
                print("out", deed)
                assert sys.stdout.encoding == "utf-8"
                print("err", deed, file=sys.stderr)
    """,
    # What pytest-forked does, whose own reports do not get through on every release of pytest.
    "conftest.py": """
        import json, os, pytest
        from _pytest.runner import runtestprotocol

        def pytest_runtest_protocol(item):
            if not item.get_closest_marker("forked"):
                return None
            hook, (reading, writing) = item.ihook, os.pipe()
            if os.fork() == 0:
                reports = runtestprotocol(item, log=False)
                data = [hook.pytest_report_to_serializable(config=item.config, report=r) for r in reports]
                os._exit(not os.write(writing, json.dumps(data).encode()))
            os.wait()
            for data in json.loads(os.read(reading, 2**16)):
                report = hook.pytest_report_from_serializable(config=item.config, data=data)
                report.longrepr = tuple(report.longrepr) if report.skipped else report.longrepr
                hook.pytest_runtest_logreport(report=report)
            return True
    """,
    "test_with_forks.py": """
        import multiprocessing, os, pytest

        @pytest.mark.forked
        def test_forked_fails(): assert False, "in the child"
        @pytest.mark.forked
        def test_forked_passes(): pass
        @pytest.mark.forked
        @pytest.mark.requires(gpu=True)
        def test_forked_needs_a_card(): pass

        def test_child_comes_back():
            if (child := os.fork()) == 0:
                raise ValueError
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        def test_pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.map(abs, [-1]) == [1]
        def test_runs_once(): open("ran", "a").write("once\\n")
    """,
    **{f"test_mock_{name}.py": UNDER_A_MOCK.format(mock) for name, mock in MOCKED.items()},
}


@pytest.fixture(scope="module", params=["none", "file"])
def meddled(request, new_sandbox):
    """In xdist's worker, and in a pytest that also writes the terminal's report."""
    isolated = ["test_streams.py"] if request.param == "file" else []
    sandbox = new_sandbox().write(MEDDLING).configure(f'isolate = "{request.param}"')
    return sandbox, sandbox.run(*isolated)


in_a_worker = pytest.mark.parametrize("meddled", ["none"], indirect=True)


@in_a_worker
@pytest.mark.parametrize("name", MOCKED)
def test_a_mock_that_outlives_a_test_changes_no_result(meddled, name):
    cells = {
        test.partition("::")[2]: cell for test, cell in meddled[1].cells.items() if f"_{name}.py" in test
    }
    states = {test: cell["state"] for test, cell in cells.items()}
    assert states == {"test_first": "passed", "test_fails": "failed", "test_last": "passed"}
    assert cells["test_fails"]["output"] == "what it printed"


def test_the_next_test_has_its_streams_back(meddled):
    _, outcome = meddled
    assert {state for test, state in outcome.states.items() if "streams" in test or "(" in test} == {"passed"}
    log = outcome.log("test_streams.py::test_it[close-does]")
    for deed in ["close", "detach", "replace", "wrap", "redirect"]:
        assert f"out {deed}\nerr {deed}\n" in log


@in_a_worker
def test_forks_are_judged_as_pytest_judges_them(meddled):
    sandbox, outcome = meddled
    cells = {test.partition("::")[2]: cell for test, cell in outcome.cells.items() if "with_forks" in test}
    assert {test: cell["state"] for test, cell in cells.items() if cell["state"] != "passed"} == {
        "test_forked_fails": "failed",
        "test_forked_needs_a_card": "skipped",
    }
    assert "in the child" in cells["test_forked_fails"]["message"]
    assert not cells["test_forked_needs_a_card"].get("undeclared_skip")
    assert sandbox.lines("ran") == ["once"]


def test_the_timer_outlives_a_fork(sandbox):
    test = "import os, time\ndef test_stuck():\n    if not os.fork(): os._exit(0)\n    time.sleep(600)"
    (cell,) = sandbox.write({"test_a.py": test}).run("--timeout", 2).cells.values()
    assert cell["state"] == "timeout"
    assert "in test_stuck" in cell["message"]


def test_a_mock_of_the_card_hides_no_fault_and_a_broken_torch_costs_one_test(sandbox):
    suite = """
        import pytest, torch
        from unittest import mock

        def test_breaks_torch(): torch.cuda.peak = None
        class TestMocked:
            @pytest.fixture(scope="class", autouse=True)
            def mocked(self):
                with mock.patch.multiple(torch.cuda, synchronize=mock.Mock(), device_count=mock.Mock()): yield
            def test_passes(self): pass
            def test_faults(self): torch.cuda.fault = "illegal memory access"
            def test_last(self): pass
    """
    sandbox.write({"test_a.py": suite}).env = fake_gpus(H100)
    assert {
        test.rpartition("::test_")[2]: state for test, state in sandbox.run(target="h100").states.items()
    } == {
        "breaks_torch": "crashed",
        "passes": "passed",
        "faults": "crashed",
        "last": "passed",
    }


@pytest.mark.parametrize(("on_import", "expected"), [("", gc.get_threshold()[0]), ("gc.set_threshold(5)", 5)])
def test_garbage_is_collected_as_often_as_under_pytest(on_import, expected, sandbox):
    source = f"import gc\n{on_import}\ndef test_it(): assert gc.get_threshold()[0] == {expected}\n"
    assert sandbox.write({"test_gc.py": source}).run().states == {"test_gc.py::test_it": "passed"}
