"""`--history`: what changed since the earlier runs, and what a kill or a second writer does to it."""

import gzip
import itertools
import json
from dataclasses import replace

import pytest

from kernlane.cli import main
from kernlane.evidence.runfolder import gather
from kernlane.history import with_history, write_durations
from kernlane.model.matrix import Column, Matrix, read_measurements
from kernlane.model.results import Result, State
from kernlane.model.timings import Benchmark, BenchmarkRow, Timing

STATES = {"P": "passed", "F": "failed", "C": "crashed", "R": "flaky", "S": "skipped", "M": "missing"}
STATES |= {"X": "xfailed"}
TEST = "a.py::test"


def stored(path):
    return json.loads(gzip.decompress(path.read_bytes()))


@pytest.fixture
def night(tmp_path):
    """Add a run with these results, and give its changes."""
    numbers = itertools.count()

    def add(*results, problems=(), runs=None):
        cells = {result.id: result for result in (*results, Result("z.py::steady", State.PASSED))}
        column = Column("h100", None, cells, problems, imports=runs or (str(next(numbers)),))
        return with_history(Matrix((column,)), tmp_path / "history", fail_slower=False).changes

    return add


@pytest.mark.parametrize(
    ("nights", "trends"),
    [
        ("F", []),
        ("PP", []),
        ("PF", ["newly failing"]),
        ("-C", ["newly failing"]),
        ("PMSF", ["newly failing"]),
        ("PFF", ["still failing"]),
        ("PFC", ["newly failing"]),
        ("PFCC", ["still failing"]),
        ("PXF", ["still failing"]),
        ("XC", ["newly failing"]),
        ("FMF", ["still failing"]),
        ("PFP", ["fixed"]),
        ("PFMP", ["fixed"]),
        ("PFPP", []),
        ("PFM", []),
        ("PRP", ["flaky lately"]),
        ("PFPF", ["newly failing", "flaky lately"]),
        ("R" + "P" * 15, []),
        ("P-", ["vanished"]),
        ("PS", ["vanished"]),
        ("P--", []),
        ("S-", []),
        ("MS", []),
        ("R-", ["vanished"]),
    ],
)
def test_trends(night, nights, trends):
    for letter in nights:
        changes = night(*([Result(TEST, State(STATES[letter]))] if letter in STATES else []))
    assert [(change.trend, change.subject) for change in changes] == [(trend, TEST) for trend in trends]


def test_the_first_bad_run_is_found_beyond_the_window(night, tmp_path):
    for state in [State.PASSED] + [State.FAILED] * 20:
        night(Result(TEST, state))
    for day, path in enumerate(sorted((tmp_path / "history").rglob("*.gz")), 1):
        dated = stored(path) | {"started": f"2020-01-{day:02}T03:00:00"}
        path.write_bytes(gzip.compress(json.dumps(dated).encode()))
    (change,) = night(Result(TEST, State.FAILED))
    assert change.detail == "first bad run 2020-01-02 03:00; last passed 2020-01-01 03:00"


def failure(words, line=7):
    return Result(TEST, State.FAILED, message=f"{words}\n\na.py:{line}: in test\n    check()")


def test_a_changed_cause_is_new_and_a_changed_number_or_line_is_not(night):
    night(Result(TEST, State.PASSED))
    night(failure("ValueError: off by 3"))
    assert night(failure("ValueError: off by 40", line=9))[0].trend == "still failing"
    (change,) = night(failure("KeyError: 'q'"))
    assert (change.trend, change.detail[:34]) == ("newly failing", "its cause has changed; last passed")


@pytest.mark.parametrize(
    ("before", "now", "trend"),
    [
        ("known failure until 2030-01-01: a\nboom", "known failure, expired on 2030-01-01: a\nboom", "still"),
        ("known failure until 2030-01-01: a\nboom", "bang", "newly"),
        ("too slow", "[XPASS(strict)] too slow", "newly"),
    ],
)
def test_an_expected_failure_is_new_only_if_it_fails_in_another_way(night, before, now, trend):
    night(Result(TEST, State.XFAILED, message=before))
    assert night(Result(TEST, State.FAILED, message=now))[0].trend == f"{trend} failing"


@pytest.mark.parametrize("fault", ["t/a.py", "t", "t/a.py::TestB", "(test process)", "(build)"])
def test_a_fault_of_no_test_has_passed_whenever_its_tests_ran(night, fault):
    for state in "PFPF":
        ran = Result("t/a.py::TestB::test[a::b]", State.PASSED)
        changes = night(ran, *([Result(fault, State.ERROR)] if state == "F" else []))
    assert [(change.trend, change.detail[:11]) for change in changes] == [("newly failing", "last passed")]


def test_an_absent_card_is_named_while_it_is_recent_unless_fewer_cards_were_asked_for(tmp_path):
    numbers = itertools.count()

    def vanished(*names, **options):
        cells = {TEST: Result(TEST, State.PASSED)}
        columns = tuple(Column(name, None, cells, imports=(str(next(numbers)),)) for name in names[:2])
        benchmarks = tuple(Benchmark(name, (BenchmarkRow("a", Timing(1)),)) for name in names[2:])
        matrix = with_history(Matrix(columns, benchmarks=benchmarks), tmp_path, fail_slower=False, **options)
        return [change.where for change in matrix.changes]

    assert vanished("cpu", "h100", "NVIDIA H100") == []
    assert vanished("cpu", is_chosen=True) == []
    assert [vanished("cpu") for _ in range(14)] == [["h100", "NVIDIA H100"]] * 13 + [[]]


def test_rows_that_are_spread_over_a_cards_files_do_not_vanish(tmp_path):
    def vanished(day, *rows):
        files = tuple(Benchmark("H100", (BenchmarkRow(row, Timing(1)),), f"2020-01-0{day}") for row in rows)
        matrix = with_history(Matrix((), benchmarks=files), tmp_path, fail_slower=False)
        return [change.subject for change in matrix.changes]

    assert [vanished(1, "a", "b"), vanished(2, "a", "b"), vanished(3, "a"), vanished(4, "a")] == [
        [],
        [],
        ["b"],
        [],
    ]


def test_no_test_vanishes_with_a_broken_file_or_a_partial_run(night):
    night(Result(TEST, State.PASSED))
    assert night(problems=("cut short",)) == ()
    assert [change.trend for change in night(Result("a.py", State.ERROR))] == ["newly failing"]
    assert night(Result(TEST, State.PASSED)) == ()


@pytest.mark.parametrize(
    ("shares", "details"),
    [
        ([0.3, 0.5, 0.3, 0.45, 0.5], []),
        ([0.3, 0.6], ["uses 60% of its tolerance, up from 30%"]),
        ([0.3, 0.33, 0.36, 0.39, 0.42, 0.45, 0.48], ["uses 48% of its tolerance, up from 36%"]),
    ],
)
def test_an_error_margin_that_drifts(night, shares, details):
    for share in shares:
        changes = night(Result(TEST, State.PASSED, tolerance_used=share))
    assert [change.detail for change in changes] == details


@pytest.mark.parametrize(
    ("times", "noise", "slower"),
    [
        ([100, 101, 99, 110], None, True),
        ([100, 100, 100, 104], None, False),
        ([100, 112, 90, 120], None, False),
        ([100, 100, 300, 100, 110], None, True),
        ([200] * 7 + [100] * 7 + [150], 0.5, True),
        ([100 * 1.03**day for day in range(20)], 0.5, True),
        ([100] * 14 + [120] * 12, 0.5, False),
        ([100, 200], None, False),
        ([100, 110], 1, True),
        ([100, 110], 3, False),
        ([100, 100, 100, 50], 1, False),
    ],
)
def test_a_benchmark_is_slower_only_beyond_its_noise(tmp_path, times, noise, slower):
    for day, time in enumerate(times, 1):
        ours = Benchmark("H100", (BenchmarkRow("decode", Timing(time, noise)),), f"2020-01-{day:02}")
        other_card = replace(ours, gpu="B200", rows=(BenchmarkRow("decode", Timing(10, noise)),))
        matrix = with_history(Matrix((), benchmarks=(ours, other_card)), tmp_path, fail_slower=True)
    assert [(change.where, change.subject) for change in matrix.changes] == [("H100", "decode")] * slower
    assert (matrix.verdict == "red") == slower


def test_a_slower_benchmark_is_red_only_under_the_setting_and_a_wrong_one_always(
    sandbox, monkeypatch, capsys
):
    def merge(row):
        bench = {"generator": "kernlane", "format": 1, "gpu": "H100", "rows": [{"name": "decode"} | row]}
        sandbox.write({"in/bench/bench.json": json.dumps(bench)})
        code = main(["matrix", "in", "a=a.xml", "--history", "history"])
        return code, "<error" in "".join(sandbox.lines("results/junit.xml")), capsys.readouterr().out

    monkeypatch.chdir(sandbox.write({"a.xml": '<testsuite><testcase name="t"/></testsuite>'}).root)
    assert merge({"ours": {"microseconds": 100, "noise_microseconds": 1}})[:2] == (0, False)
    code, in_junit, printed = merge({"ours": {"microseconds": 150}})
    assert (code, in_junit) == (0, False)
    assert "H100: decode: 150.0 µs, 50% over the usual 100.0 ± 1.0 of 1 run" in printed
    sandbox.configure("fail_slower_benchmarks = true")
    assert merge({"ours": {"microseconds": 150}})[:2] == (1, True)
    sandbox.configure("")
    assert merge({"error": "wrong result"})[:2] == (1, True)


def test_real_runs_are_compared_once_each_and_in_the_order_they_ran(sandbox):
    def changes(folder):
        outcome = sandbox.kernlane("matrix", folder, "--history", "history", out="report")
        return [(change["trend"], change["detail"]) for change in outcome.matrix["changes"]]

    test = "import os\ndef test_a(): assert not os.path.exists('broken')\ndef test_b(): pass"
    commit = sandbox.commit({"test_x.py": test})[:8]
    sandbox.run(out="monday")
    sandbox.write({"broken": ""}).run(out="tuesday")
    assert changes("monday") == []
    (_, last_pass), flaky = found = changes("tuesday")
    assert [trend for trend, _ in found] == ["newly failing", "flaky lately"]
    assert last_pass.endswith(f" at {commit}")
    assert "the same source" in flaky[1]
    assert changes("tuesday") == found
    assert changes("monday") == []
    assert len(list((sandbox.root / "history" / "tests").rglob("*.gz"))) == 2

    (sandbox.root / "broken").unlink()
    sandbox.run(out="wednesday")
    assert [trend for trend, _ in changes("wednesday")] == ["flaky lately"]  # Luck is no fix.


def test_a_late_or_repeated_shard_does_not_make_one_run_two(night):
    night(Result(TEST, State.PASSED))
    for runs in [("a",), ("a", "b"), ("a", "b again")]:
        assert [change.trend for change in night(Result(TEST, State.FAILED), runs=runs)] == ["newly failing"]
    assert night(Result(TEST, State.FLAKY))[0].detail == "needed a retry in 1 of its last 3 runs"


def test_a_damaged_copy_or_an_older_run_merged_again_changes_nothing(night):
    night(Result(TEST, State.PASSED), runs=("monday",))
    night(Result(TEST, State.FAILED), runs=("tuesday",))
    night(Result(TEST, State.MISSING), runs=("tuesday",))
    assert night(Result(TEST, State.PASSED), runs=("monday",)) == ()
    assert [change.trend for change in night(Result(TEST, State.FAILED))] == ["still failing"]


def test_benchmarks_are_ordered_by_time_however_it_is_written(tmp_path):
    for time, started in [(100, "2027-01-05T09:00:00+08:00"), (200, "2027-01-05 03:00:00")]:
        benchmark = Benchmark("H100", (BenchmarkRow("decode", Timing(time, 1)),), started)
        matrix = with_history(Matrix((), benchmarks=(benchmark,)), tmp_path, fail_slower=False)
    assert [change.trend for change in matrix.changes] == ["slower"]


ROW = {"name": "decode", "ours": {"microseconds": 1}}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "not valid JSON"),
        ("[" * 5000, "not valid JSON"),
        ({"rows": [ROW, ROW]}, "two rows have one name"),
        ({"rows": [ROW], "started": "Tuesday"}, "write started like"),
        ({"rows": [ROW | {"ours": {"microseconds": 10**400}}]}, "must be a finite number"),
    ],
    ids=range(5),
)
def test_a_benchmark_file_is_never_passed_over(tmp_path, content, problem):
    text = content if isinstance(content, str) else json.dumps(content | {"gpu": "H100", "format": 1})
    (tmp_path / "bench.json").write_text(text)
    (found,) = gather([tmp_path], tmp_path).problems
    assert problem in found


def test_writers_at_once_and_one_that_is_killed_lose_nothing(sandbox):
    for number in range(4):
        sandbox.write({f"{number}.xml": f'<testsuite><testcase name="t{number}"/></testsuite>'})
    die_before_renaming = (
        "import os, sys, kernlane.cli; os.replace = lambda *_: os._exit(9); kernlane.cli.main(sys.argv[1:])"
    )
    killed = sandbox.python("-c", die_before_renaming, "matrix", "a=0.xml", "--history", "history")
    writers = {
        n: sandbox.start("matrix", f"a={n}.xml", "--history", "history", out=f"o{n}") for n in (1, 2, 3)
    }
    outcomes = [sandbox.finish(writer, f"o{number}") for number, writer in writers.items()]
    assert [(outcome.code, "left out" in outcome.stdout) for outcome in outcomes] == [(0, False)] * 3
    assert sandbox.finish(killed).code == 9
    entries = map(stored, (sandbox.root / "history").rglob("[!.]*.gz"))
    assert sorted(test for entry in entries for test in entry["states"]) == ["t1", "t2", "t3"]


def test_a_damaged_entry_is_named_and_kept_and_a_newer_one_refused(night, tmp_path, sandbox, refusal):
    night(Result(TEST, State.PASSED))
    (entry,) = (tmp_path / "history").rglob("*.gz")
    damaged = entry.with_name("19990101T000000-001-0.json.gz")
    damaged.write_bytes(entry.read_bytes()[:60])
    sandbox.write({"a.xml": '<testsuite><testcase name="t"/></testsuite>'})
    outcome = sandbox.kernlane("matrix", "h100=a.xml", "--history", "history")
    assert (outcome.code, damaged.exists()) == (0, True)
    assert damaged.name in outcome.matrix["notes"][0]
    damaged.write_bytes(gzip.compress(json.dumps(stored(entry) | {"format": 2}).encode()))
    assert "upgrade kernlane" in refusal("matrix", "h100=a.xml", "--history", "history")
    assert "give --history a folder" in refusal("matrix", "h100=a.xml", "--history", "a.xml")


def test_uncompressed_entries_are_read_beside_compressed_ones_and_not_stored_again(night, tmp_path):
    night(Result(TEST, State.PASSED), runs=("monday",))
    (entry,) = (tmp_path / "history").rglob("*.gz")
    entry.with_suffix("").write_text(json.dumps(stored(entry)))
    entry.unlink()
    night(Result(TEST, State.PASSED), runs=("monday",))
    assert [change.trend for change in night(Result(TEST, State.FAILED))] == ["newly failing"]
    assert [path.suffix for path in sorted(entry.parent.iterdir())] == [".json", ".gz"]


def test_the_setting_keeps_the_newest_runs_and_other_peoples_files(sandbox, monkeypatch, refusal):
    folder = sandbox.write({"history/tests/a/1-notes.json": "{}"}).root / "history/tests/a"
    monkeypatch.chdir(sandbox.root)
    for number, settings in enumerate(["", "", "", "history_runs = 2"]):
        assert len(list(folder.glob("*.gz"))) == number
        sandbox.configure(settings).write({"a.xml": f'<testsuite><testcase name="t{number}"/></testsuite>'})
        assert main(["matrix", "a=a.xml", "--history", "history"]) == 0
    assert [list(stored(path)["states"]) for path in sorted(folder.glob("*.gz"))] == [["t2"], ["t3"]]
    assert (folder / "1-notes.json").exists()
    sandbox.configure("history_runs = 0")
    assert "history_runs must be 2 or more" in refusal("matrix", "a=a.xml", "--history", "history")


def test_durations_are_each_tests_latest(night, tmp_path):
    file = tmp_path / "durations.json"
    write_durations(tmp_path / "history", file)
    assert read_measurements(file, "h100") == {}
    night(Result(TEST, State.PASSED, 5), Result("b.py::test", State.PASSED, 7, peak_gpu_bytes=9))
    night(Result(TEST, State.FAILED, 6), Result("b.py::test", State.MISSING))
    write_durations(tmp_path / "history", file)
    costs = read_measurements(file, "h100")
    assert (costs[TEST].seconds, costs["b.py::test"].seconds, costs["b.py::test"].peak_gpu_bytes) == (6, 7, 9)
