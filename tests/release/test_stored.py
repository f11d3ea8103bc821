"""The run folders, history and `bench.json` that each release stored open whole."""

import pytest

from release.sample import BROKEN_TEST


def differences(old, new, where="matrix"):
    """Where `new` lacks or changes something of `old`. It may have further keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(value, new.get(key, "(absent)"), f"{where}[{key!r}]")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif old != new:
        yield f"{where} was {old!r}, and is {new!r}"


def test_joining_them_again_gives_the_same_matrix(project, stored, old_matrix):
    for row in old_matrix["tests"].values():
        for cell in row.values():
            if "repro" in cell:
                cell["repro"] = cell["repro"].replace("/sample/stored", str(stored))
    del old_matrix["format"]
    (stored / "matrix.json").unlink()

    outcome = project.kernlane("matrix", stored / "runs", "--history", stored / "history", out=stored)

    assert outcome.code == 1
    assert list(differences(old_matrix, outcome.matrix)) == []
    assert outcome.matrix["tests"].keys() == old_matrix["tests"].keys()


@pytest.mark.parametrize("column", ["cpu", "h100"])
def test_their_junit_files_can_be_imported(project, stored, old_matrix, column):
    outcome = project.kernlane("matrix", f"old={stored / 'runs' / column / 'junit.xml'}")
    assert (outcome.code, outcome.problems) == (1, "")
    assert len(outcome.states) == sum(old_matrix["columns"][column]["counts"].values())


def test_repro_brings_back_a_failure_that_only_the_record_holds(project, stored):
    outcome = project.command("repro", stored / "runs" / "cpu", BROKEN_TEST)
    assert outcome.code == 1
    assert "assert 41 == 42" in outcome.stdout
    assert project.lines("answer.py") == ["ANSWER = 42"]


def test_a_new_run_can_plan_by_their_times(project, stored, old_matrix):
    outcome = project.run(BROKEN_TEST, "--shards", 1, "--durations", stored / "matrix.json")
    (shard,) = outcome.matrix["columns"]["cpu"]["shards"]
    assert shard["planned_seconds"] == pytest.approx(old_matrix["tests"][BROKEN_TEST]["cpu"]["seconds"])
