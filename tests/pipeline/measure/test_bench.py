"""`kernlane bench` on the fake card, whose clock moves only by what a benchmark spends."""

import json
import os
import signal

import pytest

from kernlane.config.targets import load_table
from kernlane.model.hardware import Gpu, Machine
from kernlane.preflight import local_target
from kernlane.preflight.hardware_checks import check_machine
from pipeline.support.containers import SMALL_STACK
from pipeline.support.sandbox import H100, fake_gpus, wait_until

ROWS = """
import itertools, os, pathlib, time
import pytest, torch
from torch import cuda

def spending(microseconds):
    return lambda: cuda.spend(microseconds)

def note(line):
    with open("notes", "a") as file:
        print(line, file=file)

def hot(calls):
    '''Its first calls heat the card, which then runs at half speed.'''
    count = itertools.count()
    def call():
        is_hot = next(count) < calls
        pathlib.Path("heat").touch() if is_hot else pathlib.Path("heat").unlink(missing_ok=True)
        time.sleep(0.02)
        cuda.spend(20 if is_hot else 10)
    return call

@pytest.fixture(autouse=True)
def cool():
    yield
    pathlib.Path("heat").unlink(missing_ok=True)

def test_bytes(bench):
    peers = {"<slow>": spending(150), "absent": lambda: __import__("nowhere")}
    bench(spending(100), name="copy", peers=peers, bytes_moved=80e6, check=lambda: note("checked"),
          new_shape=lambda n: spending(n))

def test_flops(bench):
    bench(spending(300), name="product", bytes_moved=1000, flops=10**11)

@pytest.mark.parametrize("mean", [False, True])
def test_evolving(bench, mean):
    costs = itertools.cycle([10, 10, 10, 50])
    bench(lambda: cuda.spend(next(costs)), mean=mean, graph=False)

def test_hot_at_first(bench):
    bench(hot(7), name="hot", graph=False, mean=True)

def test_no_benchmark():
    note("plain")
"""
BAD_ROWS = """
import os, pathlib, time
from torch import cuda

def test_wrong(bench):
    bench(int, name="wrong", check=lambda: 1 / 0)

def test_dies_when_timed(bench):
    calls = []
    bench(lambda: os.abort() if calls else calls.append(1), name="dies")

def test_after_the_crash(bench):
    pathlib.Path("heat").unlink(missing_ok=True)
    time.sleep(0.2)
    bench(lambda: cuda.spend(5), name="fine")

def test_spoils_its_process(bench):
    calls = []
    def call():
        if calls:
            cuda.spend = None
            raise RuntimeError("capture invalidated")
        calls.append(1)
    bench(call, name="uncaptured")

def test_after_the_capture(bench):
    bench(lambda: cuda.spend(6), name="unspoilt")

def test_called(bench):
    bench(cuda.spend(5))

def test_twice(bench):
    bench(int, name="twin")
    bench(int, name="twin")

def test_always_hot(bench):
    pathlib.Path("heat").touch()
    time.sleep(0.05)
    bench(lambda: time.sleep(0.003), name="hot", graph=False)
"""


def on_card(sandbox, **card):
    sandbox.env = fake_gpus(H100 | card)
    return sandbox


def bench(sandbox, *words, out="out"):
    outcome = sandbox.kernlane("bench", *words, "--engine", "host", "--workers", 1, out=out)
    sheet = json.loads((outcome.out / "bench.json").read_text())
    return outcome, sheet, {row["name"]: row for row in sheet["rows"]}


@pytest.fixture(scope="module")
def timed(new_sandbox):
    sandbox = new_sandbox().configure('bench = ["speed"]').write({"speed/test_rows.py": ROWS})
    return sandbox, *bench(on_card(sandbox, heat_file=str(sandbox.root / "heat"), processes=[1]))


def test_a_row_has_its_time_its_peers_and_its_floor(timed):
    sandbox, outcome, sheet, rows = timed
    assert (outcome.code, list(outcome.matrix["columns"]), sheet["gpu"]) == (0, ["bench-h100"], H100["name"])
    assert [sheet["bytes_per_microsecond"], sheet["flops_per_microsecond"]] == pytest.approx([2e6, 5e8], 1e-4)
    copy = rows["copy"]
    assert (copy["ours"]["microseconds"], copy["peers"]["<slow>"]["microseconds"]) == (100, 150)
    floors = [copy["floor_microseconds"], rows["product"]["floor_microseconds"]]
    assert floors == pytest.approx([40, 200], 1e-4)
    assert "<slow>" in outcome.stdout
    assert sorted(sandbox.lines("notes")) == ["checked", "plain"], "neither is repeated in the timing"


def test_a_peer_that_raises_and_another_program_on_the_card_are_noted(timed):
    _, outcome, sheet, rows = timed
    assert list(rows["copy"]["peers"]) == ["<slow>"]
    assert sheet["notes"] == [
        "copy: absent was not timed: ModuleNotFoundError: No module named 'nowhere'",
        "another program was using the card, so the times may be too long",
    ]
    assert all(note in (outcome.out / "matrix.md").read_text() for note in ("absent was", "another program"))


@pytest.mark.parametrize(
    ("card", "capability", "driver", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "580.1", ("h100", "cu130")),
        ("NVIDIA H100 80GB HBM3", (9, 0), "550.1", ("h100", "cu128")),
        ("NVIDIA RTX A2000 (12GB)", (8, 6), "550.1", ("local", "cu128")),
    ],
)
def test_the_host_can_time_any_card(monkeypatch, card, capability, driver, expected):
    machine, table = Machine("x86_64", 2, driver, (Gpu(card, capability),)), load_table()
    monkeypatch.setattr("kernlane.preflight.read_machine", lambda with_gpus: machine)
    target = local_target(table, on_host=True)
    assert (target.name, target.stack) == expected
    assert check_machine(machine, target, table) == machine


def test_the_file_has_every_key_of_the_first_release(timed):
    from release.sample import RELEASES

    _, _, sheet, rows = timed
    old = json.loads((RELEASES / "716278f/stored/runs/bench.json").read_text())
    assert old.keys() <= sheet.keys()
    assert old["rows"][0].keys() <= rows["copy"].keys()
    assert old["rows"][0]["ours"].keys() == rows["copy"]["ours"].keys()


def test_an_evolving_step_can_be_timed_by_its_mean(timed):
    median, mean = (timed[3][f"speed/test_rows.py::test_evolving[{m}]"]["ours"] for m in (False, True))
    assert (median["microseconds"], mean["microseconds"]) == (10, pytest.approx(20, abs=0.5))


def test_samples_from_a_throttling_card_are_dropped_and_counted(timed):
    rows = timed[3]
    assert rows["hot"]["ours"]["microseconds"] == 10
    assert rows["hot"]["dropped_samples"] >= 3
    assert rows["copy"]["dropped_samples"] == 0


def test_elsewhere_a_benchmark_is_a_test_that_runs_once(timed):
    sandbox = timed[0]
    before = sandbox.lines("notes")
    plain = sandbox.python("-m", "pytest", "-p", "kernlane.testing.plugin", "-k", "bytes")
    assert sandbox.finish(plain, "no-report").code == 0
    assert sandbox.lines("notes") == [*before, "checked"]


def test_each_bad_row_is_named_and_the_others_are_timed(sandbox):
    on_card(sandbox, name="NVIDIA Z1", heat_file=str(sandbox.root / "heat")).write({"test_rows.py": BAD_ROWS})
    outcome, _, rows = bench(sandbox.configure('bench = ["test_rows.py"]'))
    assert (outcome.code, list(outcome.matrix["columns"])) == (1, ["bench-local"])
    assert rows.pop("fine")["ours"]["microseconds"] == 5
    assert rows.pop("unspoilt")["ours"]["microseconds"] == 6
    assert rows.keys() == {"wrong", "dies", "uncaptured", "twin"}
    assert "pass graph=False" in rows["uncaptured"]["error"]
    assert "ZeroDivisionError" in rows["wrong"]["error"]
    assert "SIGABRT" in rows["dies"]["error"]
    assert "2 benchmarks have this name" in rows["twin"]["error"]
    assert "the call is a NoneType; pass a function" in outcome.cells["test_rows.py::test_called"]["message"]
    assert "hot has no time, since the card throttled" in outcome.problems


def test_a_suite_with_no_benchmark_is_not_green(sandbox):
    outcome, _, _ = bench(sandbox.write({"test_a.py": "def test_a(): pass"}), "cpu", "test_a.py")
    assert (outcome.code, "nothing was timed" in outcome.problems) == (3, True)


def test_a_run_that_is_killed_while_timing_is_not_green(sandbox):
    source = """
    import pathlib, time
    def test_it(bench):
        calls = []
        bench(lambda: (pathlib.Path("timing").touch(), time.sleep(60)) if calls else calls.append(1))
    """
    process = sandbox.write({"test_a.py": source}).start("bench", "cpu", "test_a.py", "--workers", 1)
    wait_until((sandbox.root / "timing").exists)
    os.kill(process.pid, signal.SIGKILL)
    assert sandbox.finish(process).matrix["verdict"] == "incomplete"
    merged = sandbox.kernlane("matrix", "out", out="merged")
    assert (merged.code, "stopped before its end" in merged.problems) == (3, True)


def test_a_base_is_built_and_timed_in_its_own_image(contained):
    source = "import time, built\ndef test_it(bench): bench(lambda: time.sleep(built.SECONDS), name='nap')"
    contained.configure(f'build = "cp built.in built.py"\nbench = ["test_a.py"]\n{SMALL_STACK}')
    contained.commit({"test_a.py": source, "built.in": "SECONDS = 0.001"})
    contained.write({"built.in": "SECONDS = 0.02"})
    words = ("cpu", "--engine", contained.engine, "--workers", 1, "--against", "HEAD")
    outcome = contained.kernlane("bench", *words, out="../out")
    (row,) = json.loads((outcome.out / "bench.json").read_text())["rows"]
    assert (outcome.code, row["against"]["verdict"]) == (1, "slower")
    assert row["against"]["base_microseconds"] < 20_000 < row["against"]["microseconds"]
    assert outcome.matrix["columns"]["bench-cpu"]["shards"][0]["image"]


def test_a_base_that_imports_the_checkout_is_not_compared(checkout):
    source = f"import sys; sys.path.insert(0, {str(checkout.root / 'src')!r})\nimport kernels\n"
    checkout.commit({"test_a.py": source + "def test_a(bench): bench(int)", "src/kernels.py": ""})
    outcome, _, _ = bench(checkout, "cpu", "test_a.py", "--against", "HEAD", out="../out")
    assert outcome.code == 3
    assert "src/kernels.py, and not its own revision's copy" in outcome.problems


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cpu"], "there is nothing to time"),
        (["cpu", "test_a.py", "--against", "nope"], "'nope' is no commit"),
        (["cpu", "test_a.py", "--against", ""], "'' is no commit"),
        (["cpu", "test_a.py", "--threshold", "5"], "add --against"),
        (["cpu", "test_a.py", "--against", "HEAD", "--threshold", "nan"], "not a percentage"),
        (["h100", "test_a.py", "--variant", "slow"], "under slow's sanitizer"),
    ],
)
def test_bad_usage(sandbox, refusal, words, message):
    sandbox.configure('variants.slow.sanitize = "memcheck"').commit({"test_a.py": ""})
    assert message in refusal("bench", *words)
