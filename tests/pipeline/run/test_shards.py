"""Shards run apart and are joined, and no stored result is believed without its plan."""

import json
import shutil

import pytest

from pipeline.support.sandbox import Sandbox, text_of

SUITE = {
    "test_a.py": """
        import pytest

        @pytest.mark.parametrize("number", range(3))
        def test_number(number): open("runs", "a").write(f"{number}\\n")
    """
}


@pytest.fixture(scope="module")
def machines(new_sandbox):
    """Three tests in four shards, each run as its own machine would."""
    sandbox = new_sandbox().write(SUITE)
    codes = [
        sandbox.run("--shards", 4, "--shard", number, out=f"machines/{number}").code for number in range(1, 5)
    ]
    assert codes == [0, 0, 0, 0]
    return sandbox


@pytest.fixture
def copy(machines, tmp_path):
    shutil.copytree(machines.root, tmp_path / "copy")
    return Sandbox(tmp_path / "copy")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_shards_cover_each_test_once_and_an_empty_one_is_fine(copy):
    outcome = copy.kernlane("matrix", "machines", "--expect", "CPU")
    assert outcome.code == 0
    assert outcome.matrix["columns"]["cpu"]["counts"] == {"passed": 3}
    assert sorted(copy.lines("runs")) == ["0", "1", "2"]
    assert "| test_a.py | 3 passed |" in (outcome.out / "matrix.md").read_text()


def test_a_missing_shard_shows_its_tests(copy):
    outcome = copy.kernlane("matrix", "machines/1", "machines/3", "machines/4")
    assert (outcome.code, outcome.problems) == (3, "cpu: shard 2 of 4 is missing")
    assert outcome.states["test_a.py::test_number[1]"] == "missing"


def test_an_expected_target_or_a_named_folder_that_never_arrived_is_incomplete(copy):
    outcome = copy.kernlane("matrix", "machines", "results/b200", "--expect", "cpu,b200")
    assert outcome.code == 3
    assert "b200: it was expected" in outcome.problems
    assert "results/b200 does not exist" in outcome.problems


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("junit.xml", lambda text: text[: len(text) // 2]),
        ("junit.xml", lambda text: ""),
        ("junit.xml", lambda text: '<testsuite><testcase name="test_number[0]"/></testsuite>'),
        ("junit.xml", lambda text: text.replace(' run="', ' run="0')),
        ("junit.xml", lambda text: text[: text.index("<testcase")] + "</testsuite></testsuites>"),
        ("journal.jsonl", lambda text: text.replace('"run": "', '"run": "0')),
        ("manifest.json", lambda text: "{"),
        ("plan.json", lambda text: text.replace("test_number[0]", "test_other")),
    ],
    ids=["truncated", "empty", "foreign", "stale", "no cases", "stale journal", "manifest", "another plan"],
)
def test_a_damaged_file_is_named_and_the_others_are_still_read(copy, name, damage):
    path = copy.root / "machines/1/shard-1-of-4" / name
    path.write_text(damage(path.read_text()))
    outcome = copy.kernlane("matrix", "machines")
    assert outcome.code == 3
    assert str(path) in outcome.problems
    assert outcome.states["test_a.py::test_number[1]"] == "passed"


def test_a_failure_in_either_witness_stands(copy):
    edit(copy.root / "machines/1/shard-1-of-4/junit.xml", "</testcase>", "<failure/></testcase>")
    edit(copy.root / "machines/2/shard-2-of-4/journal.jsonl", '"passed"', '"failed"')
    assert copy.kernlane("matrix", "machines").matrix["columns"]["cpu"]["counts"] == {
        "failed": 2,
        "passed": 1,
    }


def test_a_newer_format_is_refused(copy):
    edit(copy.root / "machines/1/shard-1-of-4/manifest.json", '"format": 1', '"format": 2')
    outcome = copy.kernlane("matrix", "machines")
    assert outcome.code == 2
    assert "upgrade kernlane" in outcome.stderr


def test_revisions_are_merged_only_on_request(copy):
    copy.write({"kernel.py": "BLOCK = 2"}).run("--shards", 4, "--shard", 4, out="machines/4")
    outcome = copy.kernlane("matrix", "machines")
    assert outcome.code == 3
    assert "different source revisions" in outcome.problems
    accepted = copy.kernlane("matrix", "machines", "--mixed-revisions")
    assert accepted.code == 0
    assert "different source revisions" in accepted.stdout


def test_a_shard_with_another_seed_completes_nothing(copy):
    copy.run("--shards", 4, "--shard", 4, "--seed", 1, out="machines/4")
    assert (
        "shard 4 of 4 is missing (the others have another plan, seed, pytest arguments or versions)"
        in copy.kernlane("matrix", "machines").problems
    )


def test_a_run_that_never_started_hides_the_older_one(copy):
    assert copy.run("--shards", 4, "--shard", 1, "--", "--no-such-flag", out="machines/1").code == 2
    outcome = copy.kernlane("matrix", "machines")
    assert outcome.code == 3
    assert "unrecognized arguments: --no-such-flag" in outcome.problems


def test_resuming_runs_the_shards_that_never_started(copy):
    (copy.root / "runs").unlink()
    assert copy.run("--resume", out="machines/1").code == 0
    assert sorted(copy.lines("runs")) == ["1", "2"]


def test_shards_can_take_turns_in_one_folder(sandbox):
    sandbox.write(SUITE)
    for number in (1, 2):
        sandbox.run("--shards", 2, "--shard", number)
    assert sandbox.kernlane("matrix", "out", out="joined").code == 0


def test_a_new_run_replaces_its_own_files_and_keeps_everyone_elses(copy):
    theirs = {
        "machines/1/notes.txt": "mine",
        "machines/1/shard-1-of-4/attempt-1/core.log": "mine too",
        "machines/1/junit.xml": '<testsuite><testcase name="test_foreign"/></testsuite>',
    }
    copy.write(theirs | {"test_a.py": "def test_new(): assert False"})
    outcome = copy.run(out="machines/1")
    assert outcome.states == {"test_a.py::test_new": "failed"}
    assert not (outcome.out / "shard-1-of-4/junit.xml").exists()
    kept = {text_of(path) for path in outcome.out.rglob("*") if path.is_file()}
    assert set(theirs.values()) <= kept
    assert copy.kernlane("matrix", "machines/1").problems == ""


def test_measured_times_balance_the_next_run(sandbox):
    seconds = {
        "test_a.py::test_number[0]": 1,
        "test_a.py::test_number[1]": 1,
        "test_a.py::test_number[2]": 60,
    }
    tests = {test: {"cpu": {"state": "passed", "seconds": time}} for test, time in seconds.items()}
    sandbox.write(SUITE | {"night.json": json.dumps({"format": 1, "tests": tests})})
    outcome = sandbox.run("--shards", 2, "--shard", 1, "--durations", "night.json")
    assert list(outcome.states) == ["test_a.py::test_number[2]"]


def test_the_manifest_and_every_other_file_say_what_they_are(machines):
    shard = machines.root / "machines/1/shard-1-of-4"
    manifest = json.loads((shard / "manifest.json").read_text())
    assert manifest["versions"]["pytest"] == pytest.__version__
    assert (manifest["engine"], manifest["selection"]["seed"]) == ("host", 0)
    files = [path for path in shard.parent.rglob("*") if path.is_file()]
    assert len(files) > 10
    assert [path for path in files if "format" not in text_of(path)[:120]] == []


def test_a_projects_own_junit_file_does_not_split_its_shards_into_revisions(sandbox):
    sandbox.configure('[tool.pytest.ini_options]\naddopts = "--junitxml=report.xml"')
    sandbox.write({"test_a.py": "def test_a(): pass\ndef test_b(): pass"})
    for shard in (1, 2):
        sandbox.run("--shards", 2, "--shard", shard, out="shards")
    assert sandbox.kernlane("matrix", "shards").code == 0
