"""A run that is cancelled or killed keeps what finished, leaves no process, and can be resumed."""

import os
import signal
import subprocess
from xml.etree import ElementTree

import psutil
import pytest

from pipeline.support.sandbox import is_alive, wait_until

SUITE = {
    "test_a.py": """
        import os, subprocess, time

        def note(name): open("runs", "a").write(name + "\\n")

        def test_first(): note("first")
        def test_slow():
            note("slow")
            if not os.path.exists("hurry"):
                subprocess.Popen(["sleep", "600"], start_new_session=True)
                open("controller", "w").write(f"{os.getppid()}\\n")
                time.sleep(600)
        def test_last(): note("last")
    """
}
STOPPED_MIDWAY = {
    "test_a.py::test_first": "passed",
    "test_a.py::test_slow": "missing",
    "test_a.py::test_last": "missing",
}


def start_and_reach_the_slow_test(sandbox):
    process = sandbox.write(SUITE).start("run", "cpu", "--workers", 1)
    wait_until(
        lambda: sandbox.lines("controller") and len(sandbox.lines("out/shard-1-of-1/journal.jsonl")) == 2
    )
    return process, [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_cancelling_leaves_a_report_and_kills_only_its_own(sandbox, number):
    with subprocess.Popen(["sleep", "600"], cwd=sandbox.root) as bystander:
        process, descendants = start_and_reach_the_slow_test(sandbox)
        process.send_signal(number)
        outcome = sandbox.finish(process)
        survived = bystander.poll() is None
        bystander.kill()
    assert (outcome.code, outcome.states) == (3, STOPPED_MIDWAY)
    assert len(descendants) >= 4
    assert not any(map(is_alive, descendants))
    assert survived


def test_killing_pytest_keeps_finished_results(sandbox):
    process, descendants = start_and_reach_the_slow_test(sandbox)
    os.kill(int(sandbox.lines("controller")[0]), signal.SIGKILL)
    outcome = sandbox.finish(process)
    assert (outcome.code, outcome.states) == (3, STOPPED_MIDWAY)
    assert "SIGKILL" in outcome.cells["test_a.py::test_last"]["message"]
    assert not any(map(is_alive, descendants))


def test_a_killed_run_hides_the_older_green_and_resumes_where_it_stopped(sandbox):
    sandbox.write(SUITE | {"hurry": ""})
    assert sandbox.run().code == 0
    (sandbox.root / "hurry").unlink()
    (sandbox.root / "runs").unlink()

    process, descendants = start_and_reach_the_slow_test(sandbox)
    process.kill()
    assert sandbox.finish(process).matrix["verdict"] == "incomplete"
    wait_until(lambda: not any(map(is_alive, descendants)))
    assert len(ElementTree.parse(sandbox.root / "out/shard-1-of-1/junit.xml").findall(".//testcase")) == 3
    assert sandbox.kernlane("matrix", "out", out="joined").states == STOPPED_MIDWAY

    refused = sandbox.run("--resume", "--seed", 7)
    assert refused.code == 2
    assert "seed" in refused.stderr

    resumed = sandbox.write({"hurry": ""}).run("--resume")
    assert resumed.code == 0
    assert sandbox.lines("runs") == ["first", "slow", "slow", "last"]

    changed = sandbox.write({"kernel.py": "BLOCK = 2"}).run("--resume")
    assert changed.code == 2
    assert "another source" in changed.stderr


def test_a_reader_that_goes_away_does_not_end_the_run(sandbox):
    process = sandbox.write({"test_a.py": "def test_a(): pass"}).start("run", "cpu")
    process.stdout.close()
    assert process.wait() == 0


def test_two_runs_cannot_share_a_folder(sandbox):
    process, _ = start_and_reach_the_slow_test(sandbox)
    second = sandbox.run()
    process.terminate()
    assert second.code == 2
    assert "another run is writing" in second.stderr
    assert sandbox.finish(process).states == STOPPED_MIDWAY
