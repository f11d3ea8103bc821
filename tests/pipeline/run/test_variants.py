"""Variants, and what keeps runs of different settings or packages out of one column."""

import json
import shutil

import pytest

from kernlane.cli.arguments import parse_run
from kernlane.config.request import make_request
from pipeline.support.sandbox import fake_gpus

SETTINGS = """
    env = { MODE = "plain", KEPT = "yes" }
    pytest_args = ["--tb=line"]
    variants.Fast = { env = { MODE = "fast" }, pytest_args = ["-k", "mode"] }
    variants.old-torch = { stack = "CU128", stage = "nightly" }
    variants.checked = { sanitize = "memcheck" }
    variants.old-einops = { requirements = "old.txt" }
"""
SUITE = {
    "old.txt": "einops==0.1",
    "test_a.py": """
        import os
        def test_mode(): assert (os.environ["MODE"], os.environ["KEPT"]) == ("plain", "yes")
        def test_other(): pass
    """,
}


@pytest.fixture(scope="module")
def project(new_sandbox):
    sandbox = new_sandbox().configure(SETTINGS).write(SUITE)
    sandbox.env = fake_gpus()
    sandbox.run(out="plain")
    return sandbox


def with_einops(project, folder, version):
    info = folder / version / f"einops-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: Einops\nVersion: {version}\n")
    return project.env | {"PYTHONPATH": f"{info.parent}:{project.env['PYTHONPATH']}"}


def test_a_variant_is_a_column_beside_the_plain_one(project):
    project.run("--variant", "fast", out="fast")
    outcome = project.kernlane("matrix", "plain", "fast", "--expect", "cpu,cpu-fast,h100-old-torch")
    assert {
        test: {c: cell["state"] for c, cell in row.items()} for test, row in outcome.matrix["tests"].items()
    } == {
        "test_a.py::test_mode": {"cpu": "passed", "cpu-fast": "failed"},
        "test_a.py::test_other": {"cpu": "passed"},
    }
    assert outcome.problems == "h100-old-torch: it was expected, and no run of it was found"
    again = project.command("repro", "fast", "test_a.py::test_mode")
    assert (again.code, "('fast', 'yes')" in again.stdout) == (1, True)


def test_whole_runs_with_other_settings_get_a_column_each(project):
    project.run("--env", "MODE=other", out="other")
    outcome = project.kernlane("matrix", "plain", "other", "--expect", "cpu")
    columns = outcome.matrix["columns"]
    assert sorted(column["counts"]["passed"] for column in columns.values()) == [1, 2]
    assert (outcome.code, outcome.problems) == (1, "")
    names = sorted(columns, key=lambda name: -columns[name]["counts"]["passed"])
    assert outcome.matrix["notes"] == [
        f"{' and '.join(names)} are unlike runs of cpu: $MODE is 'plain' or 'other'"
    ]
    assert project.kernlane("matrix", "other", "plain").matrix["columns"].keys() == columns.keys()


def test_shards_that_differ_in_any_package_do_not_join(project, tmp_path, monkeypatch):
    envs = [with_einops(project, tmp_path, version) for version in ("0.7", "0.8")]
    for shard, env in enumerate(envs, start=1):
        monkeypatch.setattr(project, "env", env)
        assert project.run("--shards", 2, "--shard", shard, out=f"shards/{shard}").code == 0
    outcome = project.kernlane("matrix", "shards")
    assert outcome.code == 3
    assert "einops is 0.7 or 0.8" in outcome.problems
    refused = project.run("--shards", 2, "--shard", 1, "--resume", out="shards/1")
    assert (refused.code, "another set of package versions" in refused.stderr) == (2, True)


def test_a_run_that_recorded_no_packages_shares_its_column(project):
    shutil.copytree(project.root / "plain", project.root / "older")
    (file,) = (project.root / "older").glob("*/manifest.json")
    manifest = json.loads(file.read_text())
    assert manifest.pop("packages")["pytest"] == pytest.__version__
    file.write_text(json.dumps(manifest))
    assert list(project.kernlane("matrix", "plain", "older").matrix["columns"]) == ["cpu"]


def test_a_host_without_the_variants_packages_is_marked(project, tmp_path, monkeypatch):
    monkeypatch.setattr(project, "env", with_einops(project, tmp_path, "0.7"))
    (shard,) = project.run("--variant", "old-einops").matrix["columns"]["cpu-old-einops"]["shards"]
    assert "einops 0.7, not ==0.1" in shard["unpinned"]


@pytest.mark.parametrize(
    ("words", "column", "stack", "sanitizer", "stage", "needs_image"),
    [
        ("--variant OLD-TORCH", "h100-old-torch", "cu128", None, "nightly", True),
        ("--variant old-torch --stack cu128 --stage pr", "h100-old-torch", "cu128", None, "pr", True),
        ("--variant old-torch --stack cu130", "h100-old-torch-cu130", "cu130", None, "nightly", True),
        ("--variant checked", "h100-checked", "cu130", "memcheck", None, False),
        (
            "--variant checked --sanitize racecheck",
            "h100-checked-racecheck",
            "cu130",
            "racecheck",
            None,
            False,
        ),
        ("--variant old-einops", "h100-old-einops", "cu130", None, None, True),
        ("--variant default", "h100", "cu130", None, None, False),
    ],
)
def test_the_command_line_wins_and_shows_in_the_column(
    sandbox, monkeypatch, words, column, stack, sanitizer, stage, needs_image
):
    monkeypatch.chdir(sandbox.configure(SETTINGS).root)
    request = make_request(parse_run(["h100", *words.split()]))
    assert (request.column, request.out.name, request.target.stack) == (column, column, stack)
    assert (request.options.sanitize, request.selection.stage) == (sanitizer, stage)
    assert request.needs_image == needs_image


def test_a_refused_variant_hides_its_own_older_run_and_no_other(project, sandbox, refusal):
    for column in ("cpu", "cpu-fast"):
        shutil.copytree(project.root / "plain", sandbox.root / "results" / column)
    refusal("run", "cpu", "--variant", "fast")
    verdicts = [
        json.loads(f.read_text())["verdict"] for f in sorted(sandbox.root.glob("results/*/matrix.json"))
    ]
    assert verdicts == ["green", "incomplete"]


@pytest.mark.parametrize(
    ("settings", "words", "complaint"),
    [
        (SETTINGS, "run cpu --variant fats", "did you mean 'fast'?"),
        (SETTINGS, "run cpu --variant checked", "memcheck needs a GPU target"),
        (SETTINGS, "compile h100 --variant checked", "no use for checked's sanitizer"),
        ("variants.a.stak = 'cu128'", "targets", "did you mean 'stack'?"),
        ("variants.a.stack = 'cu1288'", "targets", "did you mean 'cu128'?"),
        ("variants.a.sanitize = 'mem'", "targets", "sanitize 'mem' is unknown"),
        ("variants.a.env.HOME = '/'", "targets", "HOME cannot be set"),
        ("variants.'../a' = {}", "targets", "with letters, digits"),
        ("variants.default = {}", "targets", "is taken"),
        ("variants = {a = {}, A = {}}", "targets", "is taken"),
        ("variants.a = {}\ntargets.cpu-a.stack = 'cpu'", "targets", "share the column cpu-a"),
        ("variants.old = {}\nfleet.h100.variants = ['odl']", "targets", "did you mean 'old'?"),
    ],
)
def test_a_mistake_gets_one_line(sandbox, refusal, settings, words, complaint):
    sandbox.configure(settings)
    assert complaint in refusal(*words.split())
