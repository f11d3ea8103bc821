"""What is left after kernlane, its supervisor or pytest gets a signal."""

import contextlib
import json
import os
import signal

import psutil
import pytest

from kernlane.engines.base import Command
from kernlane.engines.host import HostEngine
from pipeline.run.test_interruptions import STOPPED_MIDWAY, start_and_reach_the_slow_test
from pipeline.support.sandbox import is_alive, wait_until

EVENTS = "out/shard-1-of-1/attempt-1/events.jsonl"
FAMILY = """
import os, subprocess, time
subprocess.Popen(["sleep", "600"], env={})
subprocess.check_call(["setsid", "--fork", "sh", "-c", "echo ready; exec sleep 600"])
os.write(1, b"detached\\n")  # An unbuffered print is two writes, and the daemon's may fall between them.
time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("which", [0, 1], ids=["parent", "child"])
def test_killing_either_reaper_leaves_nothing_behind(tmp_path, which, number):
    process, family = start_family(tmp_path)
    family[which].send_signal(number)
    wait_until(lambda: process.poll() is not None)
    process.stop()
    assert process.poll() == -number
    assert [member for member in family if is_alive(member.pid)] == []


def test_killing_both_reapers_leaves_only_daemons(tmp_path):
    process, family = start_family(tmp_path)
    (daemon,) = [member for member in family[1:] if os.getsid(member.pid) != family[0].pid]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for reaper in family[1::-1]:
            action(reaper)
    process.stop()
    with contextlib.suppress(psutil.NoSuchProcess):  # Found too, if its reaper was slow to die.
        daemon.kill()
    assert [member for member in family if member != daemon and is_alive(member.pid)] == []


def start_family(folder):
    log = folder / "log"
    process = HostEngine().start(Command(("-c", FAMILY), folder, log, folder, {}, ()))
    wait_until(lambda: set(log.read_text().split()) == {"detached", "ready"})
    parent = psutil.Process(process.process.pid)
    family = [parent, *parent.children(recursive=True)]
    assert len(family) == 5
    return process, family


def supervisor_of(controller):
    return psutil.Process(controller).ppid()


@pytest.mark.parametrize(
    ("strike", "cause"),
    [
        (lambda pid: os.kill(supervisor_of(pid), signal.SIGKILL), "supervises pytest was killed by SIGKILL"),
        (lambda pid: os.kill(pid, signal.SIGINT), "pytest was killed by SIGINT"),
        (lambda pid: os.killpg(pid, signal.SIGINT), "pytest was killed by SIGINT"),
    ],
    ids=["the supervisor", "pytest", "pytest and its workers"],
)
def test_a_signal_from_outside_blames_no_test_and_can_be_resumed(sandbox, strike, cause):
    process, descendants = start_and_reach_the_slow_test(sandbox)
    strike(int(sandbox.lines("controller")[0]))
    outcome = sandbox.finish(process)
    assert (outcome.code, outcome.states) == (3, STOPPED_MIDWAY)
    assert cause in outcome.cells["test_a.py::test_slow"]["message"]
    assert not any(map(is_alive, descendants))
    assert sandbox.write({"hurry": ""}).run("--resume").code == 0


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 3), ("SIGKILL", 0)])
def test_a_signal_while_the_tests_are_listed_leaves_no_short_plan(sandbox, name, code):
    once = f"""
        import os, signal
        if not os.path.exists("sent"):
            open("sent", "w").close()
            os.kill(os.getpid(), signal.{name})
        def test_b(): pass
    """
    outcome = sandbox.write({"test_a.py": "def test_a(): pass", "test_b.py": once}).run()
    assert outcome.code == code
    outcome = sandbox.run("--resume") if code else outcome
    assert outcome.states == {"test_a.py::test_a": "passed", "test_b.py::test_b": "passed"}


def test_a_worker_that_outlives_pytest_blames_no_test(sandbox):
    suite = """
        import os, signal, time, psutil

        def test_a():
            controller = psutil.Process().parent()
            open("supervisor", "w").write(str(controller.ppid()))
            controller.parent().suspend()
            controller.kill()
            while os.getppid() == controller.pid: time.sleep(0.01)
    """
    # With -rA the worker reports even a pass to pytest, and so finds it gone in the middle of the test.
    words = "run", "cpu", "--engine=host", "--workers=1", "--", "-rA"
    host = sandbox.write({"test_a.py": suite}).start(*words)
    try:
        wait_until(lambda: any('"retiring": true' in line for line in sandbox.lines(EVENTS)))
    finally:
        os.kill(int(sandbox.lines("supervisor")[0]), signal.SIGCONT)
    assert sandbox.finish(host).states == {"test_a.py::test_a": "missing"}


UNREAD = """
    import os, time, pytest

    def note(name): open("runs", "a").write(name + "\\n")

    def test_0_waits():
        note("waits")
        while not os.path.exists("go"): time.sleep(0.02)
    def test_1_fails(): note("fails"); assert False, os.environ.get("MY_TOKEN")
    def test_2_is_known(): note("known"); assert False
    def test_3_crashes(): note("crashes"); os.abort()
    def test_4_hangs():
        note("hangs")
        if not os.path.exists("hurry"): time.sleep(600)
"""


def test_results_that_a_killed_host_never_read_are_kept_in_every_shard(sandbox):
    sandbox.env["MY_TOKEN"] = "hunter2hunter2"
    known = '{test = "test_a.py::test_2_is_known", link = "https://example.com/1", expires = 2999-01-01}'
    sandbox.configure(f'pass_env = ["MY_TOKEN"]\nknown_failures = [{known}]').write({"test_a.py": UNREAD})
    host = sandbox.start("run", "cpu", "--engine=host", "--workers=1", "--shards=2")
    wait_until(lambda: sandbox.lines("runs"))
    descendants = psutil.Process(host.pid).children(recursive=True)
    host.send_signal(signal.SIGSTOP)
    sandbox.write({"go": ""})
    wait_until(lambda: "hangs" in sandbox.lines("runs"))
    host.kill()
    sandbox.finish(host)
    wait_until(lambda: not any(is_alive(process.pid) for process in descendants))

    joined = sandbox.kernlane("matrix", "out", out="joined")
    assert list(joined.states.values()) == ["passed", "failed", "failed", "crashed", "missing"]
    assert "Aborted" in joined.log("test_a.py::test_3_crashes")
    resumed = sandbox.write({"hurry": ""}).run("--resume")
    assert list(resumed.states.values()) == ["passed", "failed", "xfailed", "crashed", "passed"]
    assert sandbox.lines("runs") == ["waits", "fails", "known", "crashes", "hangs", "hangs"]
    assert "hunter2" not in json.dumps([joined.matrix, resumed.matrix])


def test_resuming_a_run_that_had_no_plan_yet_does_not_bring_back_the_older_green(sandbox):
    test = """
        import os, time
        while os.path.exists("stall"): open("stalled", "w").write("yes"); time.sleep(0.05)
        def test_a(): assert not os.path.exists("stalled")
    """
    assert sandbox.write({"test_a.py": test}).run().code == 0
    host = sandbox.write({"stall": ""}).start("run", "cpu", "--engine=host")
    wait_until((sandbox.root / "stalled").exists)
    host.kill()
    sandbox.finish(host)
    (sandbox.root / "stall").unlink()
    assert sandbox.run("--resume").states == {"test_a.py::test_a": "failed"}


HOLDER = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
from kernlane.util.scratch import scratch_folder
(scratch_folder() / "home" / "locked").mkdir(parents=True)
(scratch_folder() / "home").chmod(0o500)
print(scratch_folder(), flush=True)
import time; time.sleep(600)
"""


def test_a_run_clears_the_scratch_folders_of_dead_processes_only(checkout, tmp_path):
    temporary = tmp_path / "tmp"
    (temporary / "kernlane-scratch-of-my-own").mkdir(parents=True)
    checkout.env["TMPDIR"] = str(temporary)
    with checkout.python("-c", HOLDER) as living, checkout.python("-c", HOLDER) as killed:
        kept, _ = (process.stdout.readline().strip() for process in (living, killed))
        killed.kill()
        killed.wait()
        checkout.run()
        left = {str(path) for path in temporary.glob("kernlane-*")}
        living.send_signal(signal.SIGINT)
    assert left == {kept, str(temporary / "kernlane-scratch-of-my-own")}
    assert [path.name for path in temporary.glob("kernlane-*")] == ["kernlane-scratch-of-my-own"]
