"""Which cards a run uses, how its tests are told, and the proof that they could be used. NVML is the fake."""

import platform
import shutil
import subprocess
import threading

import pytest

from kernlane.model.hardware import Gpu
from kernlane.preflight.gpu_locks import claim
from pipeline.support.sandbox import FAKES, H100, fake_gpus

HERE = f'targets.h100.architecture = "{platform.machine()}"'
A100 = {"name": "NVIDIA A100", "capability": [8, 0], "memory": 40 * 2**30}
REPORT = """
    import os, pytest, torch

    @pytest.mark.parametrize("number", range(2))
    def test_a(number):
        card = torch.cuda.get_device_properties(0).uuid
        open("seen", "a").write(f"{os.environ['CUDA_VISIBLE_DEVICES']} is card {card}\\n")
"""


def on(sandbox, *cards, suite=REPORT, visible=None):
    sandbox.configure(HERE).write({"test_a.py": suite})
    sandbox.env = fake_gpus(*cards) | {"CUDA_VISIBLE_DEVICES": visible}
    return sandbox


def test_the_number_means_the_claimed_card_among_faster_and_forbidden_ones(sandbox):
    faster = H100 | {"name": "NVIDIA B200", "capability": [10, 0]}
    outcome = on(sandbox, H100 | {"forbidden": True}, A100, H100, A100, faster, visible="1").run(
        target="h100"
    )
    assert (outcome.code, set(sandbox.lines("seen"))) == (0, {"1 is card 2"})
    assert "set CUDA_DEVICE_ORDER=PCI_BUS_ID if that is meant" in outcome.stderr


def test_where_a_number_would_mean_another_card_the_uuid_is_used(sandbox):
    outcome = on(sandbox, H100 | {"cuda_number": 1}, H100 | {"cuda_number": 0}, visible="GPU-1").run(
        target="h100"
    )
    assert (outcome.code, set(sandbox.lines("seen"))) == (0, {"GPU-1 is card 1"})
    assert "CUDA numbers the cards otherwise" in outcome.stderr


def test_each_slice_is_a_card_and_no_test_gets_two(sandbox):
    suite = f"{REPORT}\n    @pytest.mark.requires(gpus=2)\n    def test_two(): pass"
    outcome = on(sandbox, H100 | {"slices": 3}, suite=suite, visible="MIG-02,MIG-00").run(target="h100")
    assert sorted(sandbox.lines("seen")) == ["MIG-00 is card 0", "MIG-02 is card 0"]
    assert (outcome.code, outcome.states["test_a.py::test_two"]) == (0, "skipped")
    assert set(outcome.matrix["columns"]["h100"]["shards"][0]["gpus"]) == {f"{H100['name']} MIG 1g.10gb"}


def test_a_divided_board_with_no_slice_is_no_card(sandbox):
    doctor = on(sandbox, H100 | {"slices": 0}).command("doctor", "h100", "--engine", "host")
    assert (doctor.code, "found no GPU" in doctor.stdout) == (3, True)


def test_an_exclusive_card_gets_one_process_even_while_another_run_sets_up(sandbox, monkeypatch):
    context = (
        "import fcntl\nCONTEXT = open('context', 'w')\nfcntl.flock(CONTEXT, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )
    on(sandbox, H100 | {"compute_mode": 3}).write({"conftest.py": context})
    monkeypatch.setenv("KERNLANE_LOCK_DIR", str(sandbox.root))
    with claim([Gpu("H100", uuid="GPU-0")], 1, 1, threading.Event()):
        run = sandbox.start("run", "h100", "--engine", "host", "--workers", 2)
        assert any("waiting for another run" in line for line in run.stderr)
        assert not list(sandbox.root.glob("out/*/probe.log"))
    assert list(sandbox.finish(run).states.values()) == ["passed"] * 2


def test_on_an_exclusive_card_a_script_starts_from_a_pytest_that_has_run_no_test(sandbox):
    take = "context = open('context', 'w'); fcntl.flock(context, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    on(sandbox, H100 | {"compute_mode": 3}, suite=f"import fcntl\n{take}\ndef test_a(): pass")
    outcome = sandbox.write({"run.py": f"import fcntl\n{take}"}).run(".", "--script", "run.py", target="h100")
    assert list(outcome.states.values()) == ["passed"] * 2


@pytest.fixture
def without_torch(sandbox, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", FAKES / "libcuda.c"], check=True
    )
    on(sandbox, H100, suite="def test_a(): pass").write({
        "site/sitecustomize.py": "import sys\nsys.modules['torch'] = None",
        "test_kernel.py": "import pytest\npytest.importorskip('torch')",
    })  # fmt: skip
    sandbox.env["PYTHONPATH"] = f"{tmp_path / 'site'}:{sandbox.env['PYTHONPATH']}"
    sandbox.env["LD_LIBRARY_PATH"] = str(tmp_path)
    return sandbox


def test_a_stack_with_torch_is_not_green_without_it(without_torch):
    outcome = without_torch.run(target="h100")
    assert (outcome.code, "cannot import torch" in outcome.problems) == (3, True)


def test_a_stack_without_torch_proves_its_card_through_the_driver(without_torch):
    without_torch.configure(f'{HERE}\ntargets.h100.stack = "jax"\nstacks.jax = {{}}')
    outcome = without_torch.run(target="h100")
    assert (outcome.code, outcome.matrix["columns"]["h100"]["shards"][0]["gpus"]) == (0, ["NVIDIA H100 PCIe"])
    without_torch.env["FAKE_CONTEXT_ERROR"] = "46"
    outcome = without_torch.run(target="h100")
    assert (outcome.code, "CUDA error 46" in outcome.problems) == (3, True)
