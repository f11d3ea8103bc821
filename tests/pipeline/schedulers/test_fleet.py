"""The jobs that `kernlane fleet` plans from the settings, and those that it refuses."""

import json

import nox
import pytest

from kernlane.cli import main
from kernlane.config.settings import load_project
from kernlane.schedulers.github.jobs import list_jobs
from kernlane.sessions import add_sessions
from pipeline.support.sandbox import REPOSITORY
from pipeline.support.workflow_project import (
    FLEET,
    RUNNER,
)


def test_this_repositorys_jobs_are_its_nox_sessions(sandbox):
    jobs = list_jobs(load_project(REPOSITORY), ["cpu", "compile", "gpu", "h100", "bench-h100"])
    assert [job.name for job in jobs] == [
        *("cpu-1", "cpu-2", "compile-h100", "compile-b200"),
        *("h100-1", "h100-2", "b200-1", "b200-2", "bench-h100"),
    ]
    listing = sandbox.python("-m", "nox", "-f", REPOSITORY / "noxfile.py", "-l", "--json", "-k", "not none")
    assert {job.session for job in jobs} <= {row["session"] for row in json.loads(listing.communicate()[0])}


def test_the_plan_gives_a_pools_own_labels_and_expects_every_column(sandbox, monkeypatch):
    sandbox.configure("compile = ['cases.py']\n[tool.kernlane.fleet.B200]\nruns_on = ['rack-7']")
    sandbox.write({"noxfile.py": "@nox.session\ndef bench(session): ..."})
    monkeypatch.chdir(sandbox.root)
    monkeypatch.setenv("GITHUB_OUTPUT", str(sandbox.root / "output"))
    assert main(["fleet", "compile, gpu", "compile-gb10", "bench-b200", "--github"]) == 0
    outputs = dict(line.split("=", 1) for line in sandbox.lines("output"))
    assert outputs["expect"] == "compile-b200,b200,compile-gb10"
    assert [job["session"] for job in json.loads(outputs["hosted"])] == ["compile-b200", "compile-gb10"]
    on_cards = [(job["session"], job["labels"]) for job in json.loads(outputs["gpu"])]
    assert on_cards == [("gpu-b200", ["rack-7"]), ("bench", ["rack-7"])]


VARIANTS = """
    compile = ["cases.py"]
    variants = { old.stack = "cu128", fast.stage = "own", checked.sanitize = "memcheck" }
    fleet = { h100.variants = ["Old"], b200 = {} }
"""


@pytest.mark.parametrize(
    ("settings", "words", "variants", "columns"),
    [
        (VARIANTS, "all", "", "cpu compile-h100 compile-b200 h100 h100-old b200"),
        (VARIANTS, "h100-checked compile-b200-old", "", "h100-checked compile-b200-old"),
        (VARIANTS, "compile-mi300x", "", "compile-mi300x"),
        (VARIANTS, "cpu b200", "old checked", "cpu b200-old b200-checked"),
        (VARIANTS, "cpu h100", "default fast", "cpu cpu-fast h100 h100-fast"),
        ("", "all", "", "cpu"),
        (VARIANTS, "cpu bounds", "fast", "cpu-fast cpu-bounds"),
        (f"needs_gpu = true\n{FLEET}", "bounds gpu", "", "h100 h100"),
        (f"variants.bounds.sanitize = 'bounds'\n{FLEET}", "bounds gpu", "bounds", "cpu-bounds h100 h100"),
        ("compile = ['cases.py']", "hosted", "", "cpu"),
        (f"needs_gpu = true\n{FLEET}", "all", "", "h100 h100"),
    ],
)
def test_each_column_has_jobs_whose_sessions_exist(sandbox, monkeypatch, settings, words, variants, columns):
    monkeypatch.setattr(nox.registry, "_REGISTRY", {})
    add_sessions(sandbox.configure(settings).root)
    jobs = list_jobs(load_project(sandbox.root), words.split(), variants.split())
    assert [job.column for job in jobs] == columns.split()
    assert {job.session for job in jobs} <= nox.registry.get().keys()


def test_a_cards_mutants_are_dealt_to_its_shards(sandbox, monkeypatch):
    monkeypatch.setattr(nox.registry, "_REGISTRY", {})
    add_sessions(sandbox.configure(FLEET).root)
    _, *jobs = list_jobs(load_project(sandbox.root), ["cpu", "mutate-H100"])
    assert [(job.name, job.shard, job.shards, job.labels, job.engine) for job in jobs] == [
        (f"mutate-h100-{shard}", shard, 2, RUNNER, "host") for shard in (1, 2)
    ]
    assert {job.session for job in jobs} == {"mutate-h100"} <= nox.registry.get().keys()


def test_a_variants_stage_wins_over_the_workflows(sandbox):
    jobs = list_jobs(load_project(sandbox.configure(VARIANTS).root), ["b200", "b200-fast"], stage="asked")
    assert [job.stage for job in jobs] == ["asked", "own"]


@pytest.mark.parametrize(
    ("settings", "words", "complaint"),
    [
        ("", ["gpu"], "the fleet has no cards"),
        ("[tool.kernlane.fleet.cpu]", ["gpu"], "the fleet has no cards"),
        (FLEET.replace("host", "hots"), [], "did you mean 'host'?"),
        (FLEET, ["b200"], "the fleet has no b200"),
        (FLEET, ["h10"], "did you mean 'h100'?"),
        (FLEET, ["compile-h10"], "did you mean 'h100'?"),
        (FLEET, ["compile-cpu"], "'compile-cpu' names no job"),
        (FLEET, ["compile"], "runs no test"),
        (FLEET, ["mutate"], "runs no test"),
        (FLEET, ["cpu", "mutate-b200"], "the fleet has no b200"),
        (FLEET, ["cpu", "mutate-h10"], "did you mean 'h100'?"),
        (FLEET, ["gpu", "bench-h100"], "bench-h100 has nothing to time"),
        (FLEET, ["compile-h100"], "has nothing to compile"),
        (f"needs_gpu = true\n{FLEET}", ["hosted"], "add a card of the fleet, or gpu"),
        (VARIANTS, ["h100-odl"], "did you mean 'h100-old'?"),
        (VARIANTS, ["--variant", "odl"], "did you mean 'old'?"),
        (VARIANTS, ["cpu", "--variant", "old"], "can run the variant old"),
        (VARIANTS, ["cpu-checked"], "which cpu cannot run"),
        (VARIANTS, ["compile-h100-checked"], "no use for checked's sanitizer"),
        (VARIANTS, ["compile-gb10-old"], "name compile-gb10"),
        (FLEET.replace("2", "256"), [], "257 jobs, and GitHub allows 256"),
        ("[tool.kernlane.fleet.cpu]\nruns_on = ['big']", ["cpu"], "on GitHub's runners"),
        (FLEET, ["--history", "history"], "add --out"),
        (FLEET, ["--github"], "GITHUB_OUTPUT is not set"),
    ],
)
def test_jobs_that_cannot_run_are_refused(sandbox, refusal, monkeypatch, settings, words, complaint):
    monkeypatch.delenv("GITHUB_OUTPUT", raising=False)
    sandbox.configure(settings)
    assert complaint in refusal("fleet", *words)
