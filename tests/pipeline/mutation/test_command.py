"""Samples, shards, replays and refusals. The card is a fake, so its tests judge what Triton would compile."""

import shlex

import pytest

from kernlane.config.request import Options
from kernlane.mutation.scope import Scope
from pipeline.support.sandbox import H100, fake_gpus

KERNELS = """
import triton

@triton.jit
def kernel(a, b):
    first = a < b
    second = a > b
    third = b < a
"""
TEST = """
from kernels import kernel

def test_source():
    assert "first = a < b" in kernel.src and "second = a > b" in kernel.src
"""


@pytest.fixture
def project(sandbox):
    sandbox.env = fake_gpus(H100) | {"TRITON_INTERPRET": None}
    sandbox.commit({"kernels.py": KERNELS, "test_a.py": TEST})
    return sandbox


def states(report):
    return {mutant["line"]: mutant["state"] for mutant in report["mutants"]}


def test_shards_are_joined_by_resuming_and_a_survivor_is_replayed(project, mutate):
    _, part = mutate(project, "h100", "--shards", 2, "--shard", 1)
    assert len(part["mutants"]) == 2
    outcome, whole = mutate(project, "h100", "--resume")
    assert (outcome.code, states(whole)) == (1, {5: "caught", 6: "caught", 7: "survived"})
    assert len(project.lines("out/outcomes-all.jsonl")) == 2  # Its header, and the one that was missing.

    project.write({"test_a.py": TEST + "    assert 'b < a' in kernel.src\n"})
    replay = project.command(*shlex.split(whole["mutants"][-1]["replay"])[1:])
    assert (replay.code, "by test_a.py::test_source" in replay.stdout) == (0, True)
    stale, _ = mutate(project, "h100", "--resume")
    assert (stale.code, "leave out --resume" in stale.stderr) == (2, True)


def test_only_changed_lines_are_mutated(project, mutate):
    assert project.run(target="h100", out="before").code == 0
    project.write({"kernels.py": KERNELS.replace("third = b < a", "third = b > a")})
    assert states(mutate(project, "h100", "--changed-since", "before")[1]) == {7: "survived"}


def test_a_red_suite_gives_no_score(project, mutate):
    outcome, report = mutate(project.write({"test_b.py": "def test(): assert False"}), "h100")
    assert (outcome.code, report["score"], report["mutants"]) == (3, None, [])
    assert "with no mutant the suite is red" in outcome.stdout


def test_a_test_that_fails_without_the_mutant_too_catches_nothing(project, mutate):
    once = "import os\nfrom kernels import kernel\n\ndef test_once():\n    os.mkdir(kernel and 'made')"
    _, report = mutate(project.write({"test_a.py": once}), "h100", "--count", 1)
    assert list(states(report).values()) == ["unreached"]
    assert "test_a.py::test_once was left out" in report["notes"][0]


def test_the_seed_alone_decides_the_sample(project, monkeypatch):
    monkeypatch.chdir(project.root)

    def order(seed):
        scope = Scope.of(Options("cpu", seed=seed), None, (), check_bounds=True)
        return tuple(mutant.line for mutant in scope.mutants())

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(4)}) > 1


@pytest.mark.parametrize(
    ("files", "words", "cause"),
    [
        ({}, ["--only", "kernel-000000"], "there is no mutant kernel-000000"),
        ({}, ["--shard", "3", "--shards", "2"], "there is no shard 3"),
        ({}, ["--count", "0"], "--count"),
        ({}, ["nowhere.py"], "nowhere.py"),
        ({"kernels.py": ""}, [], "has no @triton.jit function"),
        ({"kernels.py": KERNELS + "("}, [], "kernels.py cannot be parsed"),
        ({"accepted-mutants.toml": "[[accept]]\nmutants = ['a']\nreason = ' '"}, [], "reason must say why"),
        ({"accepted-mutants.toml": "[[accept]]\nmutants = ['a']"}, [], "reason"),
        ({"accepted-mutants.toml": "[[accept]]\nmutants = []\nreason = 'a'\ntarget = 'h10'"}, [], "'h10'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(project, refusal, files, words, cause):
    project.write(files)
    assert cause in refusal("mutate", "cpu", *words)
