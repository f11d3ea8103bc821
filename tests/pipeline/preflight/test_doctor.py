"""`kernlane doctor`, what a run makes of its findings, and sharing a machine's GPUs. NVML is the fake."""

import platform
import threading

from kernlane.model.hardware import GIB, Gpu
from kernlane.preflight.gpu_locks import claim
from pipeline.support.sandbox import H100, fake_gpus, wait_until

HERE = f'targets.h100.architecture = "{platform.machine()}"'
WORN = H100 | {"used": 30 * GIB, "ecc_errors": 2}


def findings(sandbox, *words):
    outcome = sandbox.command("doctor", *words)
    rows = [line.split(maxsplit=2) for line in outcome.stdout.splitlines()]
    return outcome.code, {check: (level, text) for level, check, text in rows}


def test_every_problem_is_listed_with_its_fix_and_nothing_is_written(sandbox):
    sandbox.configure('targets.b200.architecture = "riscv64"').env = fake_gpus(H100, driver="550.1")
    code, found = findings(sandbox, "b200", "--engine", "docker")
    problems = {check: text for check, (level, text) in found.items() if level == "problem"}
    assert (code, set(problems)) == (3, {"card", "CPU", "driver", "engine"})
    assert all("; " in text for text in problems.values())
    assert [path.name for path in sandbox.root.iterdir()] == ["pyproject.toml"]


def test_a_field_that_the_card_does_not_report_is_unknown(sandbox):
    sandbox.configure(HERE).env = fake_gpus(H100 | {"memory": None})
    code, found = findings(sandbox, "h100", "--engine", "host")
    assert (code, found["card"][0], found["memory"][0], found["ECC"][0]) == (0, "ok", "unknown", "unknown")


def test_a_stack_that_needs_no_driver_names_no_minimum(sandbox):
    sandbox.env = fake_gpus(driver=None)
    _, found = findings(sandbox, "b200", "--stack", "cpu", "--engine", "host")
    assert found["driver"] == ("unknown", "any driver suits the cpu stack, and none gave its version")


def test_held_memory_and_ecc_errors_warn_and_stop_no_run(sandbox):
    sandbox.configure(HERE).write({"test_a.py": "def test_a(): pass"}).env = fake_gpus(WORN)
    code, found = findings(sandbox, "h100", "--engine", "host")
    assert (code, found["memory"][0], found["ECC"][0]) == (0, "warning", "warning")
    outcome = sandbox.run(target="h100")
    assert outcome.code == 0
    assert "30.0 GiB of GPU-0 is in use" in outcome.stderr
    assert "2 uncorrected ECC errors" in outcome.stderr


def test_with_no_container_engine_a_gpu_run_goes_to_the_host_and_is_marked_unpinned(sandbox):
    sandbox.configure(f"{HERE}\nstacks.cu130.triton = '0.1'").write({"test_a.py": "def test_a(): pass"})
    sandbox.env = fake_gpus(H100) | {"PATH": str(sandbox.root)}
    outcome = sandbox.kernlane("run", "h100", "--workers", 1)
    assert (outcome.code, "no container engine is installed" in outcome.stderr) == (0, True)
    (departure,) = outcome.matrix["columns"]["h100"]["shards"][0]["unpinned"]  # torch is 2.11.0+fake.
    assert departure.endswith("not 0.1")
    assert "| stack | unpinned, on the host |" in (outcome.out / "matrix.md").read_text()


def test_another_stack_gets_a_column_of_its_own(sandbox):
    sandbox.configure("stacks.bare = {}").write({"test_a.py": "def test_a(): pass"})
    (shard,) = sandbox.run("--stack", "bare").matrix["columns"]["cpu-bare"]["shards"]
    assert (shard["stack"], shard["unpinned"]) == ("bare", [])


def test_another_makers_card_is_found_by_torch_and_never_interpreted(sandbox):
    sandbox.configure('targets.mi300 = {stack = "cpu", device_flags = ["--device=/dev/kfd"]}')
    sandbox.write({"test_a.py": "import os\ndef test_a(): assert os.environ['TRITON_INTERPRET'] == '0'"})
    sandbox.env = fake_gpus(H100 | {"name": "AMD Instinct MI300X"}, driver=None)
    outcome = sandbox.run(target="mi300")
    assert (outcome.code, outcome.matrix["columns"]["mi300"]["shards"][0]["gpus"]) == (
        0,
        ["AMD Instinct MI300X"],
    )
    sandbox.env = fake_gpus(H100 | {"usable": False}, driver=None)
    assert sandbox.run(target="mi300").code == 3


HOLD = """
    import os, time

    def test_hold():
        open("cards", "a").write(os.environ["CUDA_VISIBLE_DEVICES"] + "\\n")
        while not os.path.exists("release"): time.sleep(0.05)
"""


def test_runs_take_different_cards_and_wait_when_none_is_free(sandbox):
    sandbox.configure(f"{HERE}\nshards = 1").write({"test_a.py": HOLD}).env = fake_gpus(H100, H100)
    runs = [sandbox.start("run", "h100", "--engine", "host", out=f"out{n}") for n in range(2)]
    try:
        wait_until(lambda: len(sandbox.lines("cards")) == 2)
        runs.append(sandbox.start("run", "h100", "--engine", "host", out="out2"))
        assert any("waiting for another run" in line for line in runs[2].stderr)
        assert sorted(sandbox.lines("cards")) == ["0", "1"]
    finally:
        sandbox.write({"release": ""})
    assert [sandbox.finish(run).code for run in runs] == [0, 0, 0]


def test_a_lock_that_cannot_be_made_only_warns(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KERNLANE_LOCK_DIR", str(tmp_path / "absent"))
    card = Gpu("NVIDIA H100", uuid="GPU-0")
    with claim([card], 1, 1, threading.Event()) as held:
        assert held == (card,)
    assert "another run may share the GPU" in capsys.readouterr().err


def test_a_reader_that_leaves_early_changes_neither_the_verdict_nor_the_errors(sandbox):
    sandbox.env = fake_gpus(H100) | {"PYTHONUNBUFFERED": "1"}
    with sandbox.python("-m", "kernlane", "doctor", "b200", "--engine", "host") as doctor:
        doctor.stdout.close()
        assert (doctor.stderr.read(), doctor.wait()) == ("", 3)
