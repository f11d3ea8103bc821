"""Ways in which a run could be green though something is wrong."""

import json
import shutil
import signal

import pytest

from kernlane.source.snapshot import read_source
from pipeline.support.sandbox import Sandbox, wait_until

KNOWN = 'known_failures = [{test = "*::test_known", link = "https://example.com/7", expires = 2999-01-01}]'


def test_two_tests_with_one_id_are_refused(sandbox, refusal):
    suite = """
        import pytest

        @pytest.mark.parametrize("b", ["fast-math", "math"])
        @pytest.mark.parametrize("a", ["tf32", "tf32-fast"])
        def test_x(a, b): assert (a, b) != ("tf32", "fast-math")
    """
    sandbox.write({"test_a.py": suite})
    assert "two different tests have the id test_a.py::test_x[tf32-fast-math]" in refusal("run", "cpu")


HIDDEN = {
    "test_a.py": """
        import unittest, pytest

        def allocate(): raise RuntimeError("CUDA out of memory")

        class Case(unittest.TestCase):
            def test_skips_in_subtest(self):
                with self.subTest(1): self.skipTest("no library")
            def test_memory_skips(self):
                try: allocate()
                except RuntimeError: self.skipTest("too big")
            def test_memory_skips_in_subtest(self):
                with self.subTest(1): self.skipTest("OOM")
            @unittest.skip("OOM on small cards")
            def test_never_ran(self): pass

        def test_memory_xfails():
            try: allocate()
            except RuntimeError: pytest.xfail("too big")
        def test_skips_in_subtest(subtests):
            with subtests.test(): pytest.skip("no library")
        def test_passes_in_subtest(subtests):
            with subtests.test(): pass
    """,
    "setup-tools/test_b.py": "import pytest\n@pytest.mark.timeout(400)\ndef test_b(): pass",
}


@pytest.fixture(scope="module")
def hidden(new_sandbox):
    return new_sandbox().write(HIDDEN).run(".", "test_a.py", "--", "--strict-markers", out=".")


@pytest.mark.parametrize("name", ["Case::test_skips_in_subtest", "test_skips_in_subtest"])
def test_a_skip_in_a_subtest_is_an_undeclared_skip(hidden, name):
    cell = hidden.cells[f"test_a.py::{name}"]
    assert (cell["state"], cell["undeclared_skip"]) == ("skipped", True)
    assert hidden.states["test_a.py::test_passes_in_subtest"] == "passed"


def test_running_out_of_memory_fails_however_the_test_puts_it(hidden):
    assert {test: cell["state"] for test, cell in hidden.cells.items() if cell.get("out_of_memory")} == {
        "test_a.py::Case::test_memory_skips": "failed",
        "test_a.py::Case::test_memory_skips_in_subtest": "failed",
        "test_a.py::test_memory_xfails": "failed",
    }


def test_a_folder_named_nearly_like_ours_is_collected_and_timeout_is_a_marker(hidden):
    assert hidden.states["setup-tools/test_b.py::test_b"] == "passed"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_stopped_during_a_hang_at_exit_is_incomplete_and_resumes_whole(sandbox, number):
    suite = """
        import atexit, os, time

        def test_hangs_at_exit():
            open("runs", "a").write("run\\n")
            if not os.path.exists("hurry"): atexit.register(time.sleep, 600)
        def test_last(): pass
    """
    process = sandbox.write({"test_a.py": suite}).start("run", "cpu", "--workers", 1)
    wait_until(lambda: len(sandbox.lines("out/shard-1-of-1/journal.jsonl")) == 3)
    process.send_signal(number)
    assert sandbox.finish(process).matrix["verdict"] == "incomplete"
    assert "before pytest had exited" in sandbox.kernlane("matrix", "out", out="joined").problems
    assert sandbox.write({"hurry": ""}).run("--resume").code == 0
    assert sandbox.lines("runs") == ["run", "run"]


@pytest.mark.parametrize(
    ("conftest", "selected", "words"),
    [
        ("def pytest_sessionfinish(session):\n if WORKER: session.exitstatus = 1", "fine", "exit code 1"),
        ("def pytest_sessionfinish(session):\n if not WORKER: session.exitstatus = 3", "test", "code 3"),
        ("def pytest_runtest_call():\n gc.disable(); leak = Leak(); leak.cycle = leak", "fine", "raised"),
    ],
    ids=["a worker's exit code", "beside a known failure", "an unraisable error"],
)
def test_a_session_that_fails_at_its_end_is_red(sandbox, conftest, selected, words):
    head = (
        "import gc, os\nWORKER = 'PYTEST_XDIST_WORKER' in os.environ\nclass Leak:\n def __del__(_): 1 / 0\n"
    )
    sandbox.write({"conftest.py": head + conftest})
    sandbox.write({"test_a.py": "def test_known(): assert False\ndef test_fine(): pass"}).configure(KNOWN)
    outcome = sandbox.run("--", "-k", selected, "-Werror::pytest.PytestUnraisableExceptionWarning")
    assert outcome.code == 1
    assert words in outcome.cells["(test process)"]["message"]


def test_a_retry_does_not_hide_a_shared_fixtures_teardown(sandbox):
    suite = """
        import pytest

        @pytest.fixture(scope="module")
        def pool():
            yield (taken := [])
            assert not taken

        def test_leaks(pool): pool.append(1)
        def test_last(pool): pass
    """
    assert sandbox.write({"test_a.py": suite}).run("--retries", 1).states["test_a.py::test_last"] == "error"


@pytest.fixture(scope="module")
def first_green(new_sandbox):
    sandbox = new_sandbox().write({"test_a.py": "def test_a(): pass\ndef test_b(): pass", "tiles.json": "64"})
    assert sandbox.run("--shards", 2, out="results/cpu").code == 0
    return sandbox


@pytest.fixture
def green(first_green, tmp_path):
    """A project with a green run of two shards in `results/cpu`."""
    shutil.copytree(first_green.root, tmp_path, dirs_exist_ok=True)
    return Sandbox(tmp_path)


def verdicts(sandbox):
    """Of the run's own report, and of its folder read afresh."""
    own = json.loads((sandbox.root / "results/cpu/matrix.json").read_text())
    return own["verdict"], sandbox.kernlane("matrix", "results", "--expect", "cpu").matrix["verdict"]


@pytest.mark.parametrize(
    "words", ["run CPU no/such.py", "run cpu --stack cpu no/such.py", "run cpu --worker 2 --out results/cpu"]
)
def test_a_refused_run_hides_the_older_green(green, refusal, words):
    refusal(*words.split())
    assert verdicts(green) == ("incomplete", "incomplete")


def test_a_refused_matrix_leaves_no_older_report(green, refusal):
    refusal("matrix", "results", "--expect", "b2000", "--out", "results/cpu")
    assert verdicts(green) == ("incomplete", "green")


def test_changed_data_refuses_a_resume_and_the_finished_run_stands(green, refusal):
    green.write({"tiles.json": "1"})
    assert "another source" in refusal("run", "cpu", "--resume")
    assert verdicts(green) == ("green", "green")


def test_the_report_says_when_and_of_what_the_run_was(green):
    (shard, _) = json.loads((green.root / "results/cpu/matrix.json").read_text())["columns"]["cpu"]["shards"]
    page = green.lines("results/cpu/matrix.md")
    assert f"| started | {shard['started']} |" in page
    assert f"| commit | files {shard['source_digest'][:8]} |" in page


@pytest.mark.parametrize(
    ("table", "change", "problem"),
    [
        ("selection", {"pytest_args": ["--dtype=bf16"]}, "shard 2 of 2 is missing"),
        ("versions", {"torch": "0.1"}, "shard 2 of 2 is missing"),
        (None, {"kind": "gpu"}, "a run on a GPU must name one"),
    ],
)
def test_a_shard_unlike_the_others_completes_nothing(green, table, change, problem):
    path = green.root / "results/cpu/shard-2-of-2/manifest.json"
    manifest = json.loads(path.read_text())
    manifest.get(table, manifest).update(change)
    path.write_text(json.dumps(manifest))
    outcome = green.kernlane("matrix", "results")
    assert outcome.code == 3
    assert problem in outcome.problems


def test_a_users_copies_of_our_files_outlive_the_next_run(green):
    shard = green.root / "results/cpu/shard-1-of-2"
    copies = [
        shutil.copy(shard / "plan.json", shard / "baseline.json"),
        shutil.copytree(shard / "attempt-1", shard / "for-the-bug") / "gw0.log",
        shutil.copytree(shard, shard.with_suffix(".old")) / "junit.xml",
    ]
    green.run(out="results/cpu")
    assert [path for path in copies if not path.exists()] == []
    assert not (shard / "plan.json").exists()
    assert verdicts(green) == ("green", "green")


def test_untracked_data_is_part_of_the_source_and_ignored_files_are_not(sandbox, new_sandbox):
    files = {".gitignore": "/scratch/", "kernel.py": ""}
    sandbox.commit(files)
    before = read_source(sandbox.root)
    files |= {"tiles.json": "64", "scratch/trace.json": ""}
    after = read_source(sandbox.write(files).root)
    assert not after.same_as(before)
    assert after.same_as(read_source(new_sandbox().write(files).root))
