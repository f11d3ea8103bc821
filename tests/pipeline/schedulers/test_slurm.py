"""`kernlane slurm` against the real slurmctld and slurmd. The cards are the fake ones."""

import json
import os
import shutil

import pytest

from pipeline.support.cluster import running_cluster
from pipeline.support.sandbox import H100, fake_gpus, wait_until

ON_THE_HOST = ("--", "--engine", "host", "--workers", "1")
SUITE = """
    import os, pathlib, time

    def test_a():
        pathlib.Path("seen.log").write_text(os.environ["SLURM_JOB_GPUS"])

    def test_b():
        if pathlib.Path("linger").exists():
            pathlib.Path("lingering").touch()
            time.sleep(200)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def slurm(running, sandbox):
    sandbox.env = fake_gpus(H100, H100)
    sandbox.env["PATH"] = f"{running.bin}{os.pathsep}{sandbox.env['PATH']}"
    # In the project, a GPU's lock would count as source.
    sandbox.env["KERNLANE_LOCK_DIR"] = str(running.bin.parent)
    sandbox.configure("[tool.kernlane.fleet.h100]\nshards = 2").write({"test_x.py": SUITE})
    yield running
    running("scancel", "--me")
    running.drain()


def test_two_nights_and_a_lost_task(sandbox, slurm):
    out = "out 100%j 'quoted' $HOME"
    green = sandbox.kernlane("slurm", "--wait", "--history", "history", *ON_THE_HOST, out=out)
    assert (green.code, set(green.states.values())) == (0, {"passed"})
    assert [shard["tests"] for shard in green.matrix["columns"]["h100"]["shards"]] == [1, 1]
    assert "green: 2 passed" in green.stdout
    assert sandbox.lines("seen.log") in (["0"], ["1"])
    refused = sandbox.kernlane("slurm", "h10", out=out)
    assert (refused.code, refused.matrix["verdict"]) == (2, "incomplete")

    sandbox.configure("[tool.kernlane.fleet.h100]\nshards = 2\nsbatch = ['--hold']")
    submitted = sandbox.kernlane("slurm", "--history", "history", *ON_THE_HOST, out=out)
    assert (submitted.code, submitted.matrix["verdict"]) == (0, "incomplete")
    assert "test_x.py::test_a" in (submitted.out / "slurm" / "durations.json").read_text()
    again = sandbox.kernlane("slurm", *ON_THE_HOST, out=out)
    assert (again.code, "has yet to write" in again.stderr) == (3, True)

    first, second = sorted(job for job in slurm.jobs() if "_" in job)
    slurm("scancel", second)
    slurm("scontrol", "release", first)
    slurm.drain()
    matrix = json.loads((submitted.out / "matrix.json").read_text())
    assert matrix["verdict"] == "incomplete"
    assert matrix["columns"]["h100"]["counts"] == {"missing": 1, "passed": 1}
    assert "h100: shard 2 never started in Slurm" in matrix["problems"]


def test_a_pre_empted_task_is_missing_and_blames_no_test(sandbox, slurm):
    sandbox.write({"linger": ""})
    night = sandbox.start("slurm", "--wait", "--shards", "1", *ON_THE_HOST)
    wait_until((sandbox.root / "lingering").exists)
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    outcome = sandbox.finish(night)
    assert outcome.code == 3
    assert outcome.states == {"test_x.py::test_a": "passed", "test_x.py::test_b": "missing"}


def test_a_red_shard_is_merged_beside_a_target_that_slurm_refuses(sandbox, slurm):
    sandbox.configure("[tool.kernlane.fleet.cpu]\n[tool.kernlane.fleet.B200]\ngpus = 8")
    sandbox.write({"test_x.py": "def test_a(): assert 0\ndef test_left_out(): pass"})
    outcome = sandbox.kernlane("slurm", "--wait", *ON_THE_HOST, "--", "-k", "not left_out")
    assert outcome.code == 1
    assert outcome.matrix["columns"]["cpu"]["counts"] == {"failed": 1}
    assert "b200: shard 1 was not submitted: Slurm refused the job" in outcome.problems


def test_variants_get_arrays_of_their_own_and_a_card_never_falls_back_to_the_host(sandbox, slurm):
    sandbox.configure(
        "variants.b.pytest_args = ['-k', 'test_b']\nfleet = { cpu.variants = ['b'], h100 = {} }"
    )
    sandbox.write({"test_x.py": "def test_a(): pass\ndef test_b(): pass", "bin/.keep": ""})
    for engine in ("docker", "podman", "apptainer"):
        (sandbox.root / "bin" / engine).symlink_to(shutil.which("false"))
    sandbox.env["PATH"] = f"{sandbox.root / 'bin'}{os.pathsep}{sandbox.env['PATH']}"
    outcome = sandbox.kernlane("slurm", "--wait", "--", "--workers", "1")
    counts = {name: column["counts"] for name, column in outcome.matrix["columns"].items()}
    assert (outcome.code, counts) == (3, {"cpu": {"passed": 2}, "cpu-b": {"passed": 1}, "h100": {}})


def test_a_cancelled_merge_is_no_green_and_its_array_still_holds_the_folder(sandbox, slurm):
    sandbox.configure("[tool.kernlane.fleet.h100]\ngpus = 8\nsbatch = ['--hold', '--gpus=1']")
    sandbox.env["SQUEUE_PARTITION"] = "urgent"
    night = sandbox.start("slurm", "--wait", *ON_THE_HOST)
    wait_until(lambda: len(slurm.jobs()) == 2)
    slurm("scancel", max(slurm.jobs(), key=lambda job: int(job.partition("_")[0])))
    outcome = sandbox.finish(night)
    assert (outcome.code, outcome.matrix["verdict"]) == (3, "incomplete")
    assert "has yet to write" in sandbox.kernlane("slurm", *ON_THE_HOST).stderr


def test_a_requeued_task_keeps_the_failure_that_it_saw(sandbox, slurm):
    sandbox.write(
        {"linger": "", "test_w.py": "import os\ndef test_once(): assert not os.path.exists('linger')"}
    )
    night = sandbox.start("slurm", "--wait", "--shards", "1", *ON_THE_HOST)
    wait_until((sandbox.root / "lingering").exists)
    (sandbox.root / "linger").unlink()
    (task,) = slurm.jobs("--states=RUNNING")
    slurm("scontrol", "requeue", task)
    assert sandbox.finish(night).matrix["columns"]["h100"]["counts"] == {"failed": 1, "passed": 2}


def test_no_array_is_left_behind_a_merge_that_slurm_refuses(sandbox, slurm):
    sandbox.configure("[tool.kernlane.fleet.h100]\nsbatch = ['--hold', '--partition=main']")
    sandbox.env["SBATCH_PARTITION"] = "nowhere"
    outcome = sandbox.kernlane("slurm", *ON_THE_HOST)
    assert (outcome.code, slurm.jobs()) == (3, [])
    assert "1 shard in job" in outcome.stderr
    assert "invalid partition specified: nowhere" in outcome.stderr


@pytest.mark.parametrize(
    ("settings", "words", "cause"),
    [
        ("", [], "the fleet has no cards"),
        ("", ["h10"], "did you mean 'h100'?"),
        ("[tool.kernlane.fleet.b20]", [], "did you mean 'b200'?"),
        ("[tool.kernlane.fleet.h100]\nsbatch = ['-p', 'gpu']", [], "write each option as --NAME=VALUE"),
        ("", ["h100", "--", "--shard=1"], "decides each task's --shard"),
        ("", ["h100", "--", "--engnie", "host"], "did you mean '--engine'?"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_submitted(sandbox, refusal, settings, words, cause):
    sandbox.configure(settings)
    assert cause in refusal("slurm", *words)
    assert not (sandbox.root / "results").exists()
