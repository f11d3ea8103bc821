"""`run --changed-since`, from the command line to the reports and the history."""

import gzip
import shutil

import pytest

from pipeline.support.sandbox import Sandbox

FILES = {
    "ops.py": "def add(x): return x + 1\ndef scale(x): return x * 2\n",
    "test_a.py": """
        import ops
        def test_add(): assert ops.add(1) == 2
        def test_scale(): assert ops.scale(2) == 4
    """,
}
ADD, SCALE = "test_a.py::test_add", "test_a.py::test_scale"
BROKEN = {"ops.py": FILES["ops.py"].replace("* 2", "* 3")}


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    project = Sandbox(tmp_path_factory.mktemp("first") / "project")
    project.commit(FILES)
    assert project.run("--shards", 2, out="../night").code == 0
    assert project.kernlane("matrix", "../night", "--history", "../history", out="../joined").code == 0
    return project.root.parent


@pytest.fixture
def project(first_night, tmp_path):
    """A checkout at another path, beside its run `night` and the `history` that holds that."""
    return Sandbox(shutil.copytree(first_night, tmp_path / "copy") / "project")


def reasons(outcome):
    return {test: cell["reason"] for test, cell in outcome.cells.items()}


def test_a_fault_is_red_and_the_others_are_unaffected_and_have_not_vanished(project):
    project.commit(BROKEN)
    outcome = project.run("--changed-since", "../history", out="../now")
    assert (outcome.code, outcome.states) == (1, {SCALE: "failed"})
    assert reasons(outcome) == {SCALE: "it depends on ops.py::scale"}
    column = outcome.matrix["columns"]["cpu"]
    assert (column["counts"], column["unaffected"]) == ({"failed": 1, "unaffected": 1}, [ADD])
    for report in (outcome.stdout, *((outcome.out / n).read_text() for n in ("matrix.md", "matrix.html"))):
        assert "1 failed, 1 unaffected" in report
        assert "it depends on ops.py::scale" in report
    assert "test_add" not in (outcome.out / "junit.xml").read_text()

    joined = project.kernlane("matrix", "../now", "--history", "../history", out="../joined")
    assert [(c["trend"], c["subject"]) for c in joined.matrix["changes"]] == [("newly failing", SCALE)]
    assert len(list((project.root.parent / "history/dependencies/cpu").iterdir())) == 1


def test_with_nothing_affected_every_shard_and_their_matrix_are_green(project):
    project.commit({"README.md": "New.", "ops.py": f"# Two operators.\n{FILES['ops.py']}"})
    for shard in (1, 2):
        outcome = project.run("--changed-since", "../night", "--shards", 2, "--shard", shard, out="../now")
        assert outcome.code == 0
    joined = project.kernlane("matrix", "../now", "--history", "../history", out="../joined")
    assert (joined.code, joined.matrix["tests"], joined.matrix["changes"]) == (0, {}, [])
    assert "no test is affected by what has changed since the run of" in joined.stdout
    assert "green: nothing ran, 2 unaffected" in joined.stdout


def test_a_run_can_replace_the_one_that_it_compares_with(project):
    again = ("--changed-since", "../night")
    assert project.write(BROKEN).run(*again, out="../night").states == {SCALE: "failed"}
    assert reasons(project.run(*again, out="../night")) == {SCALE: "its state in the earlier run was failed"}
    project.write({"ops.py": FILES["ops.py"].replace("+ 1", "+ 2")})
    assert project.run(*again, out="../night").states == {ADD: "failed", SCALE: "passed"}


def test_new_tests_and_always_run_and_known_failures_run_whatever_has_changed(sandbox):
    known = "known_failures = [{test = '*::test_scale', link = 'the tracker', expires = 2999-01-01}]"
    sandbox.configure(f"always_run = ['./test_smoke.py', 'typo']\n{known}").write(FILES | BROKEN)
    sandbox.write({"test_smoke.py": "def test(): pass"}).run()
    sandbox.write({"test_new.py": "def test(): pass"})
    outcome = sandbox.run("--changed-since", "out", out="now")
    assert reasons(outcome) == {
        SCALE: "its state in the earlier run was failed",
        "test_new.py::test": "it is new, or was not in the earlier run",
        "test_smoke.py::test": "always_run names it",
    }
    assert "cpu: always_run has 'typo', which names none of these tests" in outcome.matrix["notes"]


def damage(project):
    record = next(project.root.parent.glob("night/*/dependencies.json.gz"))
    record.write_bytes(gzip.compress(gzip.decompress(record.read_bytes())[:200]))


def drop_records(project):
    for record in project.root.parent.glob("night/*/dependencies.json.gz"):
        record.unlink()


@pytest.mark.parametrize(
    ("prepare", "words", "why"),
    [
        (None, ["../nowhere"], "../nowhere does not exist"),
        (drop_records, ["../night"], "has no record of what the tests of cpu depend on"),
        (damage, ["../night"], "dependencies.json.gz is not valid JSON"),
        (None, ["../night", "--seed", 1], "the seed is 0 or 1"),
        (lambda p: p.write({"table.bin": "1"}), ["../night"], "table.bin has changed"),
        (lambda p: p.git("commit", "--amend", "-m", "other"), ["../history"], "an ancestor of this commit"),
    ],
)
def test_in_doubt_everything_runs_and_a_note_says_why(project, prepare, words, why):
    if prepare:
        prepare(project)
    outcome = project.run("--changed-since", *words, out="../now")
    assert (outcome.code, outcome.states) == (0, {ADD: "passed", SCALE: "passed"})
    (note,) = outcome.matrix["notes"]
    assert note.startswith("cpu: every test was run, because ")
    assert why in note


def test_a_history_gives_the_nearest_ancestor_and_not_its_newest_run(project):
    first = project.git("rev-parse", "HEAD")
    project.commit({"ops.py": FILES["ops.py"].replace("x + 1", "1 + x")})
    project.run(out="../later")
    project.kernlane("matrix", "../later", "--history", "../history", out="../joined")
    assert project.run("--changed-since", "../history", out="../now").states == {}
    project.git("checkout", "--quiet", first)
    assert project.run("--changed-since", "../history", out="../now").states == {}


def test_a_crash_that_belongs_to_no_test_is_looked_for_again(sandbox):
    sandbox.write({"test_a.py": "import atexit, os\ndef test(): atexit.register(os.abort)"})
    assert sandbox.run().code == 1
    outcome = sandbox.run("--changed-since", "out", out="now")
    assert (outcome.code, "a fault that any test may have caused" in outcome.stdout) == (1, True)
