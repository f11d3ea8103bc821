"""Which tests share a process: `isolate` and `xdist_group`."""

import json
from collections import defaultdict

import pytest

from pipeline.support.sandbox import H100, fake_gpus

NOTES = """
    import os, sys, pytest

    @pytest.fixture(autouse=True)
    def note(request):
        imported = "+".join(sorted(name for name in sys.modules if name in ("test_a", "test_b")))
        open("notes", "a").write(f"{request.node.name} {os.getpid()} {imported}\\n")
"""


def sharing(sandbox):
    """The names of the tests that each process ran."""
    tests = defaultdict(list)
    for name, process, _ in map(str.split, sandbox.lines("notes")):
        tests[process].append(name)
    return sorted(tests.values())


@pytest.mark.parametrize(
    ("isolate", "processes"),
    [
        ("file", [["test_1", "test_2"], ["test_crash"], ["test_last"]]),
        ("test", [["test_1"], ["test_2"], ["test_crash"], ["test_last"]]),
    ],
)
def test_an_isolated_process_imports_and_runs_only_its_own(sandbox, isolate, processes):
    files = {
        "conftest.py": NOTES,
        "test_a.py": "def test_1(): pass\ndef test_2(): assert False",
        "test_b.py": "import os\ndef test_crash(): os._exit(0)\ndef test_last(): pass",
    }
    outcome = sandbox.write(files).configure(f'isolate = "{isolate}"').run("--shards", 2, workers=2)
    assert sorted(outcome.states.values()) == ["crashed", "failed", "passed", "passed"]
    assert sharing(sandbox) == processes
    assert {line.split()[2] for line in sandbox.lines("notes")} == {"test_a", "test_b"}


def test_an_unknown_isolation_is_refused(sandbox, refusal):
    sandbox.configure('isolate = "files"')
    assert "isolate cannot be 'files'; did you mean 'file'?" in refusal("run", "cpu")


GROUPS = {
    "conftest.py": NOTES,
    "test_a.py": """
        import pytest

        @pytest.mark.xdist_group("port")
        @pytest.mark.parametrize("n", range(4))
        def test_port(n): pass
        @pytest.mark.parametrize("n", range(20))
        def test_free(n): pass
    """,
    "test_b.py": """
        import pytest

        pytestmark = pytest.mark.xdist_group(name="file")
        def test_port_by_its_file(): pass
        @pytest.mark.xdist_group("port")
        def test_port_and_file(): pass
    """,
}


def test_a_group_keeps_to_one_worker_and_one_shard(sandbox):
    outcome = sandbox.write(GROUPS).run("--shards", 3, workers=2)
    assert (outcome.code, len(sandbox.lines("notes"))) == (0, 26)
    plan = json.loads((outcome.out / "shard-1-of-3/plan.json").read_text())
    assert [sum("port" in case["id"] for case in shard) for shard in plan["shards"]] == [6, 0, 0]
    assert sorted(sum("port" in name for name in names) for names in sharing(sandbox)) == [0, 6]


def test_a_crash_in_a_group_runs_once_and_spares_the_rest(sandbox):
    tests = """
        import os, pytest
        @pytest.mark.xdist_group("port")
        @pytest.mark.parametrize("n", range(3))
        def test_port(n): n != 1 or os._exit(3)
    """
    outcome = sandbox.write({"conftest.py": NOTES, "test_a.py": tests}).run(workers=2)
    assert list(outcome.states.values()) == ["passed", "crashed", "passed"]
    assert sharing(sandbox) == [["test_port[0]", "test_port[1]"], ["test_port[2]"]]


def test_isolated_tests_of_a_group_take_turns(sandbox):
    tests = """
        import time, pytest
        @pytest.mark.xdist_group("port")
        @pytest.mark.parametrize("n", range(2))
        def test_port(n):
            open("notes", "a").write("in\\n")
            time.sleep(0.5)
            open("notes", "a").write("out\\n")
    """
    sandbox.write({"test_a.py": tests}).configure('isolate = "test"').run(workers=2)
    assert sandbox.lines("notes") == ["in", "out", "in", "out"]


def test_a_script_declares_its_gpus_in_a_comment(sandbox):
    scripts = {
        "two.sh": "#!/bin/sh\r\n# kernlane: requires(gpus=2)\r\necho $CUDA_VISIBLE_DEVICES > cards",
        "four.py": "\ufeff#kernlane: requires(gpus=4)\n# kernlane: runs this nightly\nraise SystemExit(1)",
    }
    sandbox.write(scripts).env = fake_gpus(H100, H100)
    outcome = sandbox.run("--script", "two.sh", "--script", "four.py", "--shards", 2, target="h100")
    assert (outcome.code, outcome.cells["four.py"]["message"]) == (0, "needs 4 GPUs, found 2")
    assert len(sandbox.lines("cards")[0].split(",")) == 2


@pytest.mark.parametrize(
    ("comment", "complaint"),
    [("gpus=2", "write it as '# kernlane: requires(gpus=2)'"), ("requires(gpu_s=2)", "did you mean 'gpus'")],
)
def test_a_scripts_bad_declaration_is_refused(sandbox, refusal, comment, complaint):
    sandbox.write({"a.sh": f"# kernlane: {comment}"})
    assert complaint in refusal("run", "cpu", "--engine", "host", "--script", "a.sh")


def test_a_plugin_in_the_controller_still_hears_of_every_phase(sandbox):
    conftest = """
        import os
        def pytest_runtest_logreport(report):
            if "PYTEST_XDIST_WORKER" not in os.environ:
                open("heard", "a").write(f"{report.when}\\n")
    """
    sandbox.write({"conftest.py": conftest, "test_a.py": "def test_a(): pass"}).run()
    assert sandbox.lines("heard") == ["setup", "call", "teardown"]
