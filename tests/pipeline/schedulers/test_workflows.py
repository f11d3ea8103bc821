"""The real workflow files, run by `actions.py` on a planted project, and the commands behind them."""

import json
import re
import shlex
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import yaml

from kernlane.cli import main
from kernlane.config.settings import load_project
from kernlane.model.matrix import Column, Matrix
from kernlane.model.results import Result, State
from kernlane.model.timings import Benchmark, BenchmarkRow
from kernlane.model.trends import Change, Trend
from kernlane.schedulers.github.annotations import annotate
from kernlane.schedulers.github.jobs import list_jobs
from kernlane.schedulers.github.runner import guarded_log
from pipeline.support.actions import GitHub, commands_in, expand
from pipeline.support.sandbox import H100, REPOSITORY, Sandbox, fake_gpus, is_alive, wait_until

WORKFLOWS = REPOSITORY / ".github" / "workflows"
NIGHTLY, PULL_REQUEST = "kernlane-nightly.yml", "kernlane-pull-request.yml"
RUNNER = ("self-hosted", "h100")
FLEET = "[tool.kernlane.fleet.h100]\nshards = 2\n"
# The real sessions, with the packages that are here in place of those that noxw and `cpu` install.
PROJECT = {
    "noxw": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m nox "$@"\n',
    "noxfile.py": """
        import pathlib, sys
        from kernlane import sessions
        sessions.Environments.cpu_stack = lambda *_: sys.executable
        sessions.add_sessions(pathlib.Path.cwd())
    """,
    "answer.py": "ANSWER = 42\n",
    "tests/test_a.py": """
        import os, time, pytest
        from answer import ANSWER

        def test_slow(): time.sleep(0.3)

        @pytest.mark.parametrize("case", ["a,b: 100% ##[error]forged"])
        def test_answer(case):
            print("::error::forged\\r::add-mask::h100\\n  ::stop-commands::x ##[warning]forged")
            if os.environ["KERNLANE_TARGET"] == "h100":
                assert ANSWER == 42, "##[error]forged\\n::error::100%0A"

        def test_other(): pass
    """,
}
RED_TEST = "tests/test_a.py::test_answer[a,b: 100% ##[error]forged]"


def plant(folder):
    project = Sandbox(folder / "project").configure(FLEET).write(PROJECT)
    (project.root / "noxw").chmod(0o755)
    shutil.copytree(WORKFLOWS, project.root / ".github" / "workflows")
    project.commit({})
    project.env = fake_gpus()  # The real torch would take seconds to import.
    github = GitHub(project, folder)
    # An engine that is really here would build an image.
    (folder / "bin").mkdir()
    for engine in ("docker", "podman", "apptainer"):
        (folder / "bin" / engine).symlink_to(shutil.which("false"))
    machine = fake_gpus(H100)
    machine["PATH"] = f"{folder / 'bin'}:{machine['PATH']}"
    machine["PYTHONPATH"] += f":{REPOSITORY / 'ci'}"
    github.runners[RUNNER] = machine
    return github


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
    history = list(nights.github.caches.values())[-1]
    assert [len(list(history.glob(f"tests/{column}/*"))) for column in ("cpu", "h100")] == [3, 2]


def test_a_red_test_is_annotated_at_its_line_and_starts_no_command(nights):
    (name, properties, message), *others = (
        c for job in nights.red.jobs.values() for c in commands_in(job.log)
    )
    assert (name, others) == ("error", [])
    assert properties == {"title": f"{RED_TEST}: failed on h100", "file": "tests/test_a.py", "line": "10"}
    assert message.startswith("AssertionError: ##[error]forged\n")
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
    github.repository.commit({"pyproject.toml": FLEET.replace("2", "1")})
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
    assert github.caches == {}


def test_a_plan_that_fails_is_never_green_and_its_input_stays_text(github, tmp_path):
    run = github.trigger(NIGHTLY, "workflow_dispatch", {"targets": f'"$(touch${{IFS}}{tmp_path}/ran)'})
    assert results(run) == {"plan": "failure", "report": "failure"}
    assert run.matrix["verdict"] == "incomplete"
    assert "the job 'plan' ended as 'failure'" in run.jobs["report"].summary
    assert not (tmp_path / "ran").exists()


def test_a_history_that_could_not_be_restored_is_not_replaced(nights, monkeypatch):
    github, before = nights.github, dict(nights.github.caches)
    restores = iter([github._cache_restore, lambda *_, **__: {}])
    monkeypatch.setattr(github, "_cache_restore", lambda *words, **more: next(restores)(*words, **more))
    run = github.trigger(NIGHTLY, "schedule")
    assert "the history has no earlier run of cpu" in run.matrix["notes"]
    assert github.caches == before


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
    before = dict(github.caches)
    run = github.trigger(PULL_REQUEST, "pull_request", only=["plan", "report"], pull_request=labels)
    assert (run.jobs["plan"].outputs["gpu"], list(run.matrix["columns"])) == ("[]", ["cpu"])
    assert github.caches == before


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
    monkeypatch.chdir(sandbox.root)
    monkeypatch.setenv("GITHUB_OUTPUT", str(sandbox.root / "output"))
    assert main(["fleet", "compile, gpu", "compile-gb10", "bench-b200", "--github"]) == 0
    outputs = dict(line.split("=", 1) for line in sandbox.lines("output"))
    assert outputs["expect"] == "compile-b200,b200,compile-gb10"
    assert [job["session"] for job in json.loads(outputs["hosted"])] == ["compile-b200", "compile-gb10"]
    on_cards = [(job["session"], job["labels"]) for job in json.loads(outputs["gpu"])]
    assert on_cards == [("gpu-b200", ["rack-7"]), ("bench", ["rack-7"])]


@pytest.mark.parametrize(
    ("settings", "words", "complaint"),
    [
        ("", ["gpu"], "the fleet has no cards"),
        ("[tool.kernlane.fleet.cpu]", ["gpu"], "the fleet has no cards"),
        (FLEET, ["b200"], "the fleet has no b200"),
        (FLEET, ["h10"], "did you mean 'h100'?"),
        (FLEET, ["compile-h10"], "did you mean 'h100'?"),
        (FLEET, ["compile-cpu"], "'compile-cpu' names no job"),
        (FLEET, ["compile"], "runs no test"),
        (FLEET, ["bench-h100"], "runs no test"),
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


def matrix_of(*results, **more):
    cells = {result.id: result for result in results}
    return Matrix((Column("b200", None, cells), Column("h100", None, cells)), **more)


def test_annotations_stay_within_the_runners_limits_and_reach_every_file():
    many = [
        Result(f"a.py::test[{number}]", State.FAILED, message="x" * 9000, repro="again")
        for number in range(40)
    ]
    flaky = [Result(f"c.py::test[{number}]", State.FLAKY) for number in range(40)]
    annotations = annotate(matrix_of(*many, *flaky, Result("z.py::test", State.CRASHED), problems=("lost",)))
    assert [annotation.level for annotation in annotations] == ["error"] * 9 + ["warning"] * 9
    assert [annotation.title for annotation in annotations[:3]] == [
        "Incomplete",
        "z.py::test: crashed on b200, crashed on h100",
        "a.py::test[0]: failed on b200, failed on h100",
    ]
    assert annotations[2].message.endswith("\n\nagain")
    assert annotations[8].title == "And 34 more, in the report"
    assert max(len(annotation.message) for annotation in annotations) <= 4096


def test_a_red_that_is_no_tests_is_annotated_too():
    benchmark = Benchmark("H100", (BenchmarkRow("decode", error="wrong"),))
    changes = [Change(Trend.SLOWER, "H100", "conv", "by 9%", is_bad) for is_bad in (True, False)]
    annotations = annotate(matrix_of(benchmarks=(benchmark,), changes=changes))
    assert [a.message for a in annotations] == ["H100: decode: wrong", "H100: conv: slower: by 9%"]


@pytest.mark.parametrize(
    ("test", "text", "line"),
    [
        ("t/a.py::test", "t/a.py:3: in test\nt/a.py:7: \nlib/t/a.py:9: Error", "7"),
        ("t/a.py", 'Traceback:\n  File "/w/t/a.py", line 3, in <module>\n  File "t/a.py", line 7, in f', "7"),
        (
            "t/a.py::test",
            '(most recent call first):\n  File "/w/t/a.py", line 7\n  File "t/a.py", line 3',
            "7",
        ),
        ("t/a.py::test", "was killed", None),
    ],
)
def test_an_annotation_is_at_the_innermost_line_of_the_tests_file(test, text, line):
    (annotation,) = annotate(matrix_of(Result(test, State.CRASHED, message="boom", output=text)))
    assert (annotation.place["file"], annotation.place.get("line")) == ("t/a.py", line)
    assert annotation.message == f"boom\n\n{text}"
