"""Both comparisons, as the pull request workflow runs them on a merge that is slower and spills."""

import json
from types import SimpleNamespace

import pytest

from pipeline.measure.spilling import AFTER, BEFORE
from pipeline.support.workflow_project import FLEET, PULL_REQUEST, plant

SETTINGS = """
bench = ["speed.py"]
compile = ["cases.py"]
build = "cp costs.in costs.py"
fail_new_spills = true
"""
SPEED = """
import pytest
from torch import cuda
from costs import COSTS, SIDE

@pytest.mark.parametrize("name", COSTS)
def test_it(bench, name):
    with open({log!r}, "a") as file:
        print(SIDE, name, file=file)
    bench(lambda: cuda.spend(COSTS[name]), name=name)
"""


@pytest.fixture(scope="module")
def pull(tmp_path_factory):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("github")
    github, turns = plant(folder), folder / "turns"
    project = github.repository.configure(SETTINGS + FLEET)
    project.env["XDG_CACHE_HOME"] = str(folder / "cache")
    project.commit({"speed.py": SPEED.format(log=str(turns)), "cases.py": BEFORE})
    project.git("branch", "feature")
    costs = {"same": 100, "worse": 100, "better": 100, "slightly": 100}
    base = project.commit({"costs.in": f"SIDE, COSTS = 'base', {costs}"})
    project.git("switch", "--quiet", "feature")
    costs |= {"worse": 105, "better": 80, "slightly": 102, "added": 7}
    project.commit({"costs.in": f"SIDE, COSTS = 'head', {costs}", "cases.py": AFTER})
    project.git("switch", "--quiet", "--create", "merge", base)
    project.git("merge", "--quiet", "--no-edit", "--strategy-option=theirs", "feature")

    github.variables = {"KERNLANE_PULL_REQUEST": "compile"}
    run = github.trigger(PULL_REQUEST, "pull_request", pull_request={"labels": [{"name": "bench"}]})
    (sheet,) = run.report.rglob("bench.json")
    return SimpleNamespace(run=run, base=base[:8], sheet=json.loads(sheet.read_text()), turns=turns)


def test_a_slowdown_past_the_threshold_and_new_spills_are_red(pull):
    rows = {row["name"]: row for row in pull.sheet["rows"]}
    assert (pull.sheet["against"], pull.sheet["threshold_percent"]) == (pull.base, 3)
    assert rows.pop("added")["not_compared"] == "it is new"
    assert {n: (round(row["against"]["ratio"], 6), row["against"]["verdict"]) for n, row in rows.items()} == {
        "same": (1, "within the threshold"),
        "worse": (1.05, "slower"),
        "better": (0.8, "faster"),
        "slightly": (1.02, "within the threshold"),
    }
    matrix = pull.run.matrix
    assert (matrix["verdict"], matrix["problems"]) == ("red", [])
    assert {(change["trend"], change["subject"], change["is_bad"]) for change in matrix["changes"]} == {
        ("slower", "worse", True),
        ("new spills", "held", True),
    }
    assert any("does not say when it throttles" in note for note in matrix["notes"])
    assert pull.run.jobs["bench-h100"].environment == "gpu"


def test_the_revisions_take_turns_until_each_row_is_settled(pull):
    turns = [line.split() for line in pull.turns.read_text().splitlines()]
    same, worse = ([side for side, name in turns if name == row][2:] for row in ("same", "worse"))
    assert worse == ["base", "head", "head", "base", "base", "head", "head", "base", "base", "head"]
    assert same == worse[:6]


def test_both_comparisons_are_in_the_job_summary_and_on_the_page(pull):
    summary, page = pull.run.jobs["report"].summary, (pull.run.report / "matrix.html").read_text()
    assert "| worse | **slower** | 100.0 | 105.0 | 1.050 | 1.050 to 1.050 | 5 | 0 |" in summary
    assert "| held | **new spills** |" in summary
    assert "| scaled | changed |" in summary
    assert "| moved | changed |" not in summary
    assert f"against {pull.base}, threshold 3%</h3>" in page
    assert f"Machine code of compile-h100 against {pull.base}</h3>" in page
    assert "5.0% over" in (pull.run.report / "junit.xml").read_text()
