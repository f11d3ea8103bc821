"""The real workflow files, run by `actions.py` on a planted project, and what their jobs print."""

import json
import re
import shlex
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import yaml

from kernlane.schedulers.github.runner import guarded_log
from pipeline.support.actions import commands_in, expand
from pipeline.support.sandbox import Sandbox, fake_gpus, is_alive, wait_until
from pipeline.support.workflow_project import (
    FLEET,
    MERGE,
    NIGHTLY,
    PROJECT,
    PULL_REQUEST,
    RED_TEST,
    RUNNER,
    WORKFLOWS,
    plant,
)


@pytest.fixture
def github(tmp_path):
    return plant(tmp_path)


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """A green night, a red one, and one on which the runner is offline."""
    github = plant(tmp_path_factory.mktemp("github"))
    green = github.trigger(NIGHTLY, "schedule")
    github.repository.commit({"answer.py": "ANSWER = 41\n"})
    red = github.trigger(NIGHTLY, "schedule")
    machine = github.runners.pop(RUNNER)
    offline = github.trigger(NIGHTLY, "schedule")
    return SimpleNamespace(github=github, machine=machine, green=green, red=red, offline=offline)


def results(run):
    return {name: job.result for name, job in run.jobs.items()}


def histories(github):
    return {key: folder for key, folder in github.caches.items() if "history" in key}


def planned_seconds(run):
    return sum(shard["planned_seconds"] for shard in run.matrix["columns"]["h100"]["shards"])


def test_a_green_night_joins_every_shard(nights):
    run = nights.green
    assert results(run) == dict.fromkeys(["plan", "cpu-1", "h100-1", "h100-2", "report"], "success")
    assert {name: column["counts"] for name, column in run.matrix["columns"].items()} == {
        "cpu": {"passed": 3},
        "h100": {"passed": 3},
    }
    assert "## Green: 6 passed" in run.jobs["report"].summary
    assert [commands_in(job.log) for job in run.jobs.values()] == [[]] * 5


def test_nothing_that_a_job_fetches_or_writes_changes_the_source(nights):
    manifests = list(nights.red.report.rglob("manifest.json"))
    assert len(manifests) == 3
    for source in (json.loads(manifest.read_text())["source"] for manifest in manifests):
        assert not any(source.get(key) for key in ("diff", "untracked", "new_files"))


def test_the_second_night_plans_by_the_first_nights_times(nights):
    measured = sum(row["h100"]["seconds"] for row in nights.green.matrix["tests"].values())
    assert planned_seconds(nights.green) == 3
    assert planned_seconds(nights.red) == pytest.approx(measured, abs=0.05)
    assert nights.red.matrix["problems"] == []


def test_a_red_night_is_compared_with_the_history_and_added_to_it(nights):
    assert nights.red.matrix["verdict"] == "red"
    assert nights.red.jobs["report"].result == "failure"
    changes = [(c["trend"], c["where"], c["subject"]) for c in nights.red.matrix["changes"]]
    assert changes == [("newly failing", "h100", RED_TEST)]
    history = list(histories(nights.github).values())[-1]
    assert [len(list(history.glob(f"tests/{column}/*"))) for column in ("cpu", "h100")] == [3, 2]


def test_a_red_test_is_annotated_at_its_line_and_starts_no_command(nights):
    (name, properties, message), *others = (
        c for job in nights.red.jobs.values() for c in commands_in(job.log)
    )
    assert (name, others) == ("error", [])
    assert "failed on h100" in properties["title"]
    assert (properties["file"], properties["line"]) == ("tests/test_a.py", "10")
    assert "AssertionError: ##[error]forged\n" in message
    assert "::error::100%0A" in message


def test_logs_and_repro_commands_work_once_the_report_is_downloaded(nights, tmp_path):
    report = nights.red.jobs["report"]
    nights.github.repository.git("clone", "--quiet", ".", str(tmp_path / "checkout"))
    checkout = Sandbox(tmp_path / "checkout").configure(FLEET)
    run_id, name, folder = re.search(
        r"`gh run download (\d+) --name (\S+) --dir (\S+)`", report.summary
    ).groups()
    assert int(run_id) == nights.red.id
    shutil.copytree(nights.red.artifacts / name, checkout.root / folder)

    cell = nights.red.matrix["tests"][RED_TEST]["h100"]
    assert "::add-mask::h100" in (checkout.root / folder / cell["log"]).read_text()
    (printed,) = re.findall(r"^  \| (kernlane repro .*)", report.log, re.MULTILINE)
    assert shlex.split(printed) == shlex.split(cell["repro"])
    assert cell["repro"] in report.summary
    checkout.env = nights.machine
    again = checkout.command(*shlex.split(printed)[1:])
    assert (again.code, "assert 41 == 42" in again.stdout) == (1, True)


def test_an_offline_runner_shows_as_missing(nights):
    run = nights.offline
    assert run.matrix["verdict"] == "incomplete"
    assert run.jobs["report"].result == "failure"
    problem = "h100: it was expected, and no run of it was found"
    ((level, properties, message),) = commands_in(run.jobs["report"].log)
    assert (level, properties) == ("error", {"title": "Incomplete"})
    assert message.startswith("the job 'gpu' ended as 'cancelled'")
    assert message.endswith(problem)
    assert problem in run.jobs["report"].summary


def test_a_manual_run_of_one_card_is_completed_by_running_its_jobs_again(github):
    github.repository.configure(FLEET.replace("2", "1")).commit({})
    machine = github.runners.pop(RUNNER)
    run = github.trigger(NIGHTLY, "workflow_dispatch", {"targets": "H100"})
    assert results(run) == {"plan": "success", "h100-1": "cancelled", "report": "failure"}
    assert (run.matrix["verdict"], list(run.matrix["columns"])) == ("incomplete", ["h100"])

    github.runners[RUNNER] = machine
    assert github.attempt(run, only=["h100-1", "report"]).matrix["verdict"] == "green"
    assert "this is attempt 2" in run.jobs["report"].summary
    assert (run.artifacts / "report-1").exists()

    del github.runners[RUNNER]  # The last attempt's artifact is still there.
    assert github.attempt(run, only=["h100-1", "report"]).matrix["verdict"] == "incomplete"
    assert "the job 'gpu' ended as 'cancelled'" in run.jobs["report"].summary
    assert histories(github) == {}


def test_a_night_can_try_mutants_and_a_survivor_makes_it_red(github):
    pytest.importorskip("triton")
    kernel = "import triton, triton.language as tl\n@triton.jit\ndef sign(x, n): tl.store(x, n < 0)\n"
    check = "import torch, kernel\ndef test(): kernel.sign[(1,)](x := torch.zeros(1), -5); assert x == 1"
    github.repository.commit({"kernel.py": kernel, "tests/test_a.py": check})
    github.repository.env = {}  # The real torch.
    github.variables = {"KERNLANE_NIGHTLY": "cpu mutate"}
    run = github.trigger(NIGHTLY, "schedule")
    assert results(run) == {
        "plan": "success",
        "cpu-1": "success",
        "mutate-cpu-1": "failure",
        "report": "failure",
    }
    assert (run.matrix["verdict"], run.matrix["problems"], list(run.matrix["columns"])) == (
        "red",
        [],
        ["cpu"],
    )
    ((where, kernel, detail),) = ((c["where"], c["subject"], c["detail"]) for c in run.matrix["changes"])
    assert (where, kernel, detail[:20]) == ("mutate-cpu", "kernel.py::sign", "off by one at line 3")
    assert "mutate-cpu: score 50%: 1 caught, 1 survived, of 2 mutants" in run.jobs["report"].summary
    assert "1 kernel with surviving mutants" in run.jobs["report"].summary
    assert (run.report / "runs/mutate-cpu-1/mutants.html").exists()


def test_a_job_never_leaves_the_image_and_a_full_re_run_keeps_the_report_before_it(github):
    github.repository.configure("[tool.kernlane.fleet.h100]").commit({})
    run = github.trigger(NIGHTLY, "workflow_dispatch", {"targets": "gpu"})
    assert (run.matrix["verdict"], run.matrix["tests"]) == ("incomplete", {})
    assert re.search("docker|container engine", run.matrix["problems"][-1], re.IGNORECASE)
    first = run.matrix

    github.attempt(run)
    assert not (run.artifacts / "report-1").exists()
    assert json.loads((run.artifacts / "earlier-attempts/report-1/matrix.json").read_text()) == first
    assert "attempt 1 was incomplete, see report-1 in the artifact" in run.matrix["notes"][-1]


def test_a_merge_group_gets_its_variant_stage_and_secret_with_no_edit(github):
    settings = "pass_env = ['HF_*']\nvariants.fast.env.MODE = 'fast'\n" + FLEET.replace("2", "1")
    check = (
        "from os import getenv as e\ndef test(): assert e('MODE') + e('HF_TOKEN')[::-1] == 'fast=terces-a'"
    )
    github.repository.configure(settings).commit({"tests/test_a.py": check})
    github.variables = {
        f"KERNLANE_MERGE_GROUP{name}": value
        for name, value in {"": "gpu", "_VARIANTS": "fast", "_STAGE": "-a $stage"}.items()
    }
    github.secrets = {
        "KERNLANE_SECRETS": "# For the models\r\nexport HF_TOKEN='a-secret='\r\nOTHER=unwanted\r\n"
    }
    run = github.trigger(MERGE, "merge_group")
    assert (run.matrix["verdict"], list(run.matrix["columns"])) == ("green", ["h100-fast"])
    (manifest,) = run.report.rglob("manifest.json")
    assert json.loads(manifest.read_text())["selection"]["stage"] == "-a $stage"
    job = run.jobs["h100-fast-1"]
    assert (commands_in(job.log), job.environment) == ([("add-mask", {}, "a-secret=")], "gpu-nightly")
    assert "pass_env does not name line 3" in job.log
    assert not any(b"a-secret" in file.read_bytes() for file in run.artifacts.rglob("*") if file.is_file())
    assert github.trigger(MERGE, "push", only=["plan"]).jobs["plan"].outputs["expect"] == "cpu,h100"


def test_a_secret_that_is_no_assignment_is_refused_unseen(refusal, monkeypatch):
    monkeypatch.setenv("KERNLANE_SECRETS", "\nhf_bare-token")
    line = refusal("run", "cpu")
    assert "line 2 of the secret KERNLANE_SECRETS is not NAME=VALUE" in line
    assert "bare" not in line


def test_a_plan_that_fails_is_never_green_and_its_input_stays_text(github, tmp_path):
    run = github.trigger(NIGHTLY, "workflow_dispatch", {"targets": f'"$(touch${{IFS}}{tmp_path}/ran)'})
    assert results(run) == {"plan": "failure", "report": "failure"}
    assert run.matrix["verdict"] == "incomplete"
    assert "the job 'plan' ended as 'failure'" in run.jobs["report"].summary
    assert not (tmp_path / "ran").exists()


def test_a_history_that_could_not_be_restored_is_not_replaced(nights, monkeypatch):
    github, before = nights.github, histories(nights.github)
    restores = iter([github._cache_restore, *[lambda *_, **__: {}] * 2])
    monkeypatch.setattr(github, "_cache_restore", lambda *words, **more: next(restores)(*words, **more))
    run = github.trigger(NIGHTLY, "schedule")
    assert "the history has no earlier run of cpu" in run.matrix["notes"]
    assert histories(github) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_nox_alone_ends_the_run_with_a_report(sandbox, number):
    hang = "import os, time\ndef test(): open('pid', 'w').write(str(os.getpid())); time.sleep(200)"
    sandbox.write({"noxfile.py": PROJECT["noxfile.py"], "test_a.py": hang})
    sandbox.env = fake_gpus()
    session = sandbox.python("-m", "nox", "-s", "cpu", "--", "--workers", "1", "--out", "out")
    wait_until(lambda: sandbox.lines("pid"))
    session.send_signal(number)
    session.wait()
    assert not is_alive(*sandbox.lines("pid"))
    assert sandbox.finish(session).states == {"test_a.py::test": "missing"}


def test_a_pull_request_needs_no_card_and_writes_no_history(nights):
    github, labels = nights.github, {"labels": [{"name": "gpus"}]}
    before, jobs = histories(github), ["plan", "cpu-bounds-1", "report"]
    run = github.trigger(PULL_REQUEST, "pull_request", only=jobs, pull_request=labels)
    assert (run.jobs["plan"].outputs["gpu"], set(run.matrix["columns"])) == ("[]", {"cpu", "cpu-bounds"})
    assert run.matrix["columns"]["cpu-bounds"]["counts"] == {"passed": 3}
    assert histories(github) == before


def test_with_the_label_a_pull_request_reaches_a_card_through_the_environment(nights):
    labels = {"labels": [{"name": "bug"}, {"name": "gpu"}]}
    run = nights.github.trigger(PULL_REQUEST, "pull_request", only=["plan", "h100-1"], pull_request=labels)
    assert run.jobs["h100-1"].environment == "gpu"
    assert nights.green.jobs["h100-1"].environment == "gpu-nightly"


def read(name):
    return yaml.safe_load((WORKFLOWS / name).read_text())


def test_the_deadline_cancels_the_nightly_and_no_manual_run():
    def group(name, event):
        return expand(read(name)["concurrency"], {"github": {"event_name": event, "ref": "refs/heads/main"}})

    deadline = group("kernlane-deadline.yml", "schedule")
    assert deadline == group(NIGHTLY, "schedule") | {"cancel-in-progress": True}
    assert deadline["group"] != group(NIGHTLY, "workflow_dispatch")["group"]


@pytest.mark.parametrize("name", sorted(file.name for file in WORKFLOWS.glob("kernlane*.yml")))
def test_every_job_only_reads_and_has_a_timeout(name):
    workflow = read(name)
    assert workflow["permissions"] in ({}, {"contents": "read"})
    for job in workflow["jobs"].values():
        assert "permissions" not in job
        assert "uses" in job or job["timeout-minutes"]
        assert "uses" in job or "environment" in job or job["runs-on"] == "ubuntu-24.04"


@pytest.mark.parametrize(
    "text",
    [
        "::error::x",
        "a\n \t::error::x",
        "\u200b:\u200b:error::x",
        "a ##[error]x",
        "###[[a]",
        "#\u200b#\u200b[a]",
    ],
)
def test_no_printed_text_is_a_command(text, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    with guarded_log():
        print(text)
        print(text, file=sys.stderr)
    for log in capsys.readouterr():
        assert commands_in(log.replace("\u200b", "")) == []
        assert log.replace("| ", "").replace("''", "") == f"{text}\n"
