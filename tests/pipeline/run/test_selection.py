"""Which files run where: `register_cuda_ci`, and scripts as test cases."""

import json

import pytest

from kernlane import register_cuda_ci
from kernlane.config.targets import load_table
from kernlane.contract.card_names import misspelling_of
from kernlane.contract.registration import Runner, read_registrations
from kernlane.util.errors import UsageError
from pipeline.support.sandbox import is_alive


def registrations(tmp_path, source, target="b200", gpus=4):
    path = tmp_path / "test_file.py"
    path.write_text(source)
    runner = Runner(target, gpus, None, load_table().aliases(), load_table().find(target).backend)
    return [runner.objection(registration) for registration in read_registrations(path, runner)]


@pytest.mark.parametrize(
    ("arguments", "target", "gpus", "objection"),
    [
        ('est_time=180, stage="base-b-kernel-unit", runner_config="4-gpu-b200"', "b200", 4, None),
        ('1, runner_config="4-gpu-b200"', "b200", 2, "registered for 4 GPUs, found 2"),
        ('1, runner_config="4-gpu-b200"', "gb200", 4, "registered for 4-gpu-b200"),
        ('1, runner_config="4-gpu-b200"', "cpu", 0, "registered for 4-gpu-b200"),
        ('1, runner_config="B200"', "b200", 1, None),
        ('1, runner_config="1-gpu-large"', "h100", 1, None),
        ('1, runner_config="cpu"', "cpu", 0, None),
        ('5, "stage-b-test-large-2-gpu"', "a100", 2, None),
        ('5, "stage-b-test-large-2-gpu"', "cpu", 0, "registered for 2 GPUs, found 0"),
        ('1, runner_config="2-gpu"', "a100", 2, None),
        ('1, runner_config="deepep-4-gpu-b200"', "b200", 4, None),
        ('1, runner_config="8-gpu-h20"', "h200", 8, "registered for 8-gpu-h20"),
        (
            '1, runner_config="1-gpu-v100"',
            "h100",
            1,
            "registered for 1-gpu-v100, and no target is named v100",
        ),
        ('1, runner_config="a10"', "a100", 1, "registered for a10, and no target is named a10"),
        ('1, "nightly-8-gpu-h200-basic"', "h200", 8, None),
        ('1, "nightly-4-gpu-gb300-kimi-k25"', "b300", 4, "registered for nightly-4-gpu-gb300-kimi-k25"),
        ('1, "base-b-test-1-gpu-small"', "h100", 1, "registered for base-b-test-1-gpu-small"),
        ('1, "stage-c-test-large-b200"', "b200", 1, None),
        ('1, "nightly-8-gpu-common"', "b200", 8, None),
        (
            '1, "nightly-1-gpu-r100"',
            "h100",
            1,
            "registered for nightly-1-gpu-r100, and no target is named r100",
        ),
        (
            '1, runner_config="b200", disabled="too slow", in_process_group="g"',
            "b200",
            1,
            "disabled: too slow",
        ),
    ],
)
def test_a_registration_selects_by_target_and_gpu_count(tmp_path, arguments, target, gpus, objection):
    assert registrations(tmp_path, f"register_cuda_ci({arguments})", target, gpus) == [objection]


@pytest.mark.parametrize(
    ("call", "runs_on"),
    [
        ('register_cuda_ci(1, "base-a-test-1-gpu-large")', ["h100"]),
        ('register_cpu_ci(1, "base-b-test-cpu-arm64")', ["cpu"]),
        ('register_cpu_ci(1, stage="base-a", runner_config="cpu")', ["cpu"]),
        ('register_amd_ci(1, suite="stage-b-test-1-gpu-large-amd")', ["mi300x"]),
        ('register_amd_ci(1, stage="stage-b", runner_config="1-gpu-small-amd")', ["mi300x"]),
        ('register_amd_ci(1, suite="stage-b-test-1-gpu-small-amd-mi35x")', []),
        ('register_npu_ci(1, suite="stage-b-test-1-npu-a2")', []),
    ],
)
def test_each_backend_keeps_to_its_own_hardware(tmp_path, call, runs_on):
    targets = {"cpu": 0, "h100": 1, "mi300x": 1}
    assert [
        name for name, gpus in targets.items() if registrations(tmp_path, call, name, gpus) == [None]
    ] == runs_on


def test_calls_are_found_under_any_import(tmp_path):
    source = (
        "\ufeffimport kernlane\r\nfrom sglang.test.ci.ci_register import register_cuda_ci as register\r\n"
        "kernlane.register_cuda_ci(1, runner_config='h100')\r\nregister(1, runner_config='b200')\r\n"
        "# register_cuda_ci(1, runner_config='nonsense')\r\n"
    )
    assert registrations(tmp_path, source) == ["registered for h100", None]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ('1, runner_config="4-gpu-b2000"', "unknown target 'b2000'; did you mean 'b200'"),
        ('1, runner_config="1-gpu-h1o0"', "did you mean 'h100'"),
        ('1, runner_config="1-gpu-lagre"', "did you mean 'large'"),
        ('1, suite="nightly-8-gpu-h2000"', "did you mean 'h200'"),
        ("est_time=SECONDS", "literal values"),
        ('1, stag="a"', "did you mean 'stage'"),
        ('stage="a"', "lacks the key 'est_time'"),
        ('"long"', "est_time must be a number"),
        ("1, None, False, None, 5", "too many positional arguments"),
    ],
)
def test_a_bad_registration_names_its_file_and_line(tmp_path, arguments, complaint):
    with pytest.raises(UsageError, match=rf"test_file\.py:2: .*{complaint}"):
        registrations(tmp_path, f"import kernlane\nkernlane.register_cuda_ci({arguments})")


def test_a_call_is_read_under_try_and_refused_under_a_condition(tmp_path):
    call = "    register_cuda_ci(1, runner_config='h100')\n"
    assert registrations(tmp_path, f"try:\n{call}except ImportError: pass") == ["registered for h100"]
    with pytest.raises(UsageError, match=r"test_file\.py:2: .*move it to the top level"):
        registrations(tmp_path, f"if True:\n{call}")


def test_calling_it_does_nothing():
    assert register_cuda_ci(est_time=1, stage="any", runner_config="4-gpu-b200") is None


def registered(arguments, body="def test_it(): pass"):
    return f"from kernlane import register_cuda_ci\nregister_cuda_ci({arguments})\n{body}\n"


REGISTERED = {
    "test_b200.py": "from sglang.test.ci.ci_register import register_cuda_ci\n"
    "register_cuda_ci(est_time=9, stage='unit', runner_config='4-gpu-b200')\ndef test_it(): pass",
    "test_long.py": registered("est_time=500, stage='unit', runner_config='cpu'"),
    "test_nightly.py": registered("est_time=1, stage='nightly', runner_config='cpu'"),
    "test_anywhere.py": "def test_one(): pass\ndef test_two(): pass",
}


def test_a_run_selects_without_importing_and_plans_by_est_time(sandbox):
    outcome = sandbox.write(REGISTERED).run("--stage", "unit", "--shards", 2)
    assert outcome.code == 0
    assert outcome.cells["test_b200.py"]["message"] == "registered for 4-gpu-b200"
    assert outcome.matrix["ran_nowhere"] == ["test_b200.py"]
    plan = json.loads((outcome.out / "shard-1-of-2/plan.json").read_text())
    assert [[case["id"] for case in shard] for shard in plan["shards"]] == [
        ["test_long.py::test_it"],
        ["test_anywhere.py::test_one", "test_anywhere.py::test_two"],
    ]


def test_a_stage_also_has_the_name_of_sglangs_suite(sandbox):
    outcome = sandbox.write(REGISTERED).run("test_long.py", "test_nightly.py", "--stage", "unit-test-cpu")
    assert outcome.states == {"test_long.py::test_it": "passed"}


@pytest.mark.parametrize(
    ("card", "meant"),
    [("rtx4900", "rtx4090"), ("rtx409", "rtx4090"), ("rtx4080", None), ("rtx4090d", None), ("rtx6000", None)],
)
def test_a_real_card_is_no_misspelling_of_its_neighbour(card, meant):
    assert misspelling_of(card, load_table().aliases()) == meant


def test_a_misspelt_stage_or_runner_stops_the_run(sandbox, refusal):
    sandbox.write(REGISTERED)
    assert "did you mean 'nightly'" in refusal("run", "cpu", "--stage", "nighly")
    sandbox.write({"test_typo.py": registered("1, runner_config='8-gpu-h1000'")})
    assert "test_typo.py:2: register_cuda_ci names the unknown target 'h1000'" in refusal("run", "cpu")


SCRIPTS = {
    "lib/helper.py": "",
    "gates/sibling.py": "",
    "gates/pass.py": """
        import os, sys, helper, sibling
        assert __name__ == "__main__" and sys.argv[1:] == []
        assert (os.environ["KERNLANE_TARGET"], os.environ["KERNLANE_SEED"]) == ("cpu", "5")
        assert (os.environ["TRITON_INTERPRET"], os.environ["CUDA_VISIBLE_DEVICES"]) == ("1", "")
    """,
    "gates/fail.py": "print('the answer was 41'); raise SystemExit(1)",
    "gates/exit_130.py": "raise SystemExit(130)",
    "gates/no_shebang.sh": "exit 0",
    "gates/crash.py": "import ctypes; ctypes.string_at(0)",
    "gates/hang.py": """
        import subprocess, time
        open("child", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
        def stuck(): time.sleep(600)
        stuck()
    """,
    "gates/b200.py": registered("1, runner_config='b200'", "raise SystemExit(1)"),
    "gates/with space.sh": "exit 7",
    "test_a.py": "def test_a(): pass",
}


def test_scripts_from_the_settings_are_judged_by_exit_code(sandbox):
    sandbox.write(SCRIPTS).configure('scripts = "gates/*.*"\n[tool.pytest.ini_options]\npythonpath = ["lib"]')
    (sandbox.root / "gates/no_shebang.sh").chmod(0o755)
    outcome = sandbox.run("--timeout", 4, "--seed", 5, "--", "-k", "not sibling", workers=2)
    assert outcome.states == {
        "gates/pass.py": "passed",
        "gates/fail.py": "failed",
        "gates/exit_130.py": "failed",
        "gates/no_shebang.sh": "passed",
        "gates/crash.py": "crashed",
        "gates/hang.py": "timeout",
        "gates/b200.py": "skipped",
        "gates/with space.sh": "failed",
        "test_a.py::test_a": "passed",
    }
    assert outcome.cells["gates/fail.py"]["output"] == "the answer was 41"
    assert "in stuck" in outcome.cells["gates/hang.py"]["output"]
    assert not is_alive(sandbox.lines("child")[0])


def test_a_script_named_alone_runs_alone(sandbox):
    assert sandbox.write(SCRIPTS).run("--script", "./gates/sibling.py").states == {
        "gates/sibling.py": "passed"
    }


def test_the_run_folder_is_not_collected_though_it_may_hold_the_tests(sandbox):
    outcome = sandbox.write({"test_a.py": "def test_a(): pass"}).run(out=".")
    assert outcome.states == {"test_a.py::test_a": "passed"}
    assert ">>> shard-1-of-1" not in outcome.log("test_a.py::test_a")


def test_a_suite_outside_the_working_directory_is_its_own_project(sandbox, new_sandbox):
    other = new_sandbox().write({"tests/test_far.py": "def test_far(): pass"})
    assert sandbox.run(other.root / "tests").states == {"tests/test_far.py::test_far": "passed"}
