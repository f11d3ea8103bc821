"""`kernlane bench` on the fake card, whose clock moves only by what a benchmark spends."""

import json
import os
import signal

import pytest

from pipeline.support.sandbox import H100, Sandbox, fake_gpus, wait_until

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
    peers = {"<slow>": spending(150)}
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
    return sandbox, *bench(on_card(sandbox, heat_file=str(sandbox.root / "heat")))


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
    on_card(sandbox, heat_file=str(sandbox.root / "heat")).write({"test_rows.py": BAD_ROWS})
    outcome, _, rows = bench(sandbox, "h100", "test_rows.py")
    assert outcome.code == 1
    assert rows.pop("fine")["ours"]["microseconds"] == 5
    assert rows.keys() == {"wrong", "dies", "twin"}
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


COMPARED = """
import pytest
from torch import cuda
from kernels import COSTS, SIDE

@pytest.mark.parametrize("name", COSTS)
def test_it(bench, name):
    with open({log!r}, "a") as file:
        print(SIDE, name, file=file)
    bench(lambda: cuda.spend(COSTS[name]), name=name)
"""


@pytest.fixture(scope="module")
def compared(new_sandbox):
    """The kernels are built, and the change is not committed."""
    outer = new_sandbox()
    sandbox = on_card(Sandbox(outer.root / "project"))
    sandbox.configure('bench = ["test_speed.py"]\nbuild = "cp kernels.in kernels.py"')
    sandbox.env["XDG_CACHE_HOME"] = str(outer.root / "cache")
    costs = {"same": 100, "worse": 100, "better": 100, "slightly": 100}
    files = {"test_speed.py": COMPARED.format(log=str(outer.root / "turns"))}
    commit = sandbox.commit(files | {"kernels.in": f"SIDE, COSTS = 'base', {costs}"})
    costs |= {"worse": 105, "better": 80, "slightly": 102, "added": 7}
    sandbox.write({"kernels.in": f"SIDE, COSTS = 'head', {costs}"})
    return sandbox, commit, outer, *bench(sandbox, "h100", "--against", "HEAD", out="../out")


def test_a_slowdown_past_the_threshold_is_red(compared):
    _, commit, _, outcome, sheet, rows = compared
    assert (outcome.code, sheet["against"], sheet["threshold_percent"]) == (1, commit[:8], 3)
    assert rows.pop("added")["not_compared"] == "it is new"
    found = {
        name: (round(row["against"]["ratio"], 6), row["against"]["verdict"]) for name, row in rows.items()
    }
    assert found == {
        "same": (1, "within the threshold"),
        "worse": (1.05, "slower"),
        "better": (0.8, "faster"),
        "slightly": (1.02, "within the threshold"),
    }
    assert [(change["subject"], change["is_bad"]) for change in outcome.matrix["changes"]] == [
        ("worse", True)
    ]
    assert "does not say when it throttles" in outcome.matrix["notes"][0]


def test_the_revisions_take_turns_until_each_row_is_settled(compared):
    turns = [line.split() for line in compared[2].lines("turns")]
    same, worse = ([side for side, name in turns if name == row][2:] for row in ("same", "worse"))
    assert worse == ["base", "head", "head", "base", "base", "head", "head", "base", "base", "head"]
    assert same == worse[:6]


def test_the_comparison_is_in_every_report_of_a_merge(compared):
    sandbox, commit, outer, *_ = compared
    merged = sandbox.kernlane("matrix", "../out", "--expect", "bench-h100", out="../merged")
    assert merged.code == 1
    line = "| worse | **slower** | 100.0 | 105.0 | 1.050 | 1.050 to 1.050 | 5 | 0 |"
    assert line in (merged.out / "matrix.md").read_text()
    assert f"against {commit[:8]}, threshold 3%</h3>" in (merged.out / "matrix.html").read_text()
    assert "5.0% over" in (merged.out / "junit.xml").read_text()
    assert sorted(path.name for path in outer.root.glob("project*")) == ["project"]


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
