"""What a real container gets from its machine: variables, folders, the network, limits and cards."""

import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from pipeline.engines.test_world import LEAKY_TESTS, SECRET, assert_no_leak, files_with_secret
from pipeline.support.containers import SMALL_STACK, in_engine
from pipeline.support.sandbox import FAKES, H100, fake_gpus, wait_until

WORLD = """
env = { MODE = "a b", PYTHONPATH = "src" }
pass_env = ["HF_TOKEN", "NCCL_*"]
mounts = ["../models:/hf:ro", "$NOTES:~/notes"]
caches = ["~/.cache/jit"]
network = true
"""
GIVEN = """
    import os, pathlib, socket, pytest
    HOME = pathlib.Path.home()

    def test_env():
        import from_src
        assert [os.environ[name] for name in ("MODE", "CI", "NCCL_DEBUG")] == ["a b", "true", "INFO"]
    def test_mounts():
        assert open("/hf/weights").read() == "1"
        with pytest.raises(OSError, match="Read-only"): open("/hf/new", "w")
        (HOME / "notes" / "note").touch()
    def test_cache():
        (HOME / ".cache" / "other").mkdir()
        (HOME / ".cache" / "jit" / "kernel").touch(exist_ok=False)
    def test_network():
        socket.create_connection(("127.0.0.1", int(os.environ["PORT"])), 5).close()
        assert socket.gethostbyname(socket.gethostname())
"""


def test_the_settings_reach_the_container_and_a_secret_reaches_no_file(contained, tmp_path):
    contained.configure(SMALL_STACK + WORLD)
    contained.write(
        {"test_a.py": GIVEN, "test_b.py": LEAKY_TESTS, "src/from_src.py": "", "../models/weights": "1"}
    )
    contained.env |= {
        "HF_TOKEN": SECRET,
        "NCCL_DEBUG": "INFO",
        "CI": "true",
        "NOTES": str(tmp_path / "notes"),
    }
    absent = contained.run()
    assert (absent.code, f"{tmp_path}/notes does not exist" in absent.stderr) == (2, True)

    (tmp_path / "notes").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = contained.run("--env", f"PORT={server.getsockname()[1]}")
    assert [state for test, state in outcome.states.items() if "test_a.py" in test] == ["passed"] * 4
    assert "*" * len(SECRET) in outcome.cells["test_b.py::test_skips"]["message"]
    assert_no_leak(outcome)
    assert (tmp_path / "notes" / "note").exists()
    (cell,) = contained.run("test_a.py::test_cache").cells.values()
    assert "FileExistsError" in cell["message"]
    assert "jit/kernel" in cell["message"]


def test_a_secret_is_in_no_process_list_and_no_log_of_a_killed_run(contained, real_engine):
    test = "import os, time\ndef test_a(): print(os.environ['HF_TOKEN']); time.sleep(600)"
    contained.configure(f'{SMALL_STACK}pass_env = ["HF_TOKEN"]').write({"test_a.py": test})
    contained.env["HF_TOKEN"] = SECRET
    run = contained.start("run", "cpu", "--engine", contained.engine, "--workers", 1)
    try:
        wait_until(lambda: any(SECRET in log.read_text() for log in contained.root.rglob("gw0.log")))
        commands = " ".join(str(process.info) for process in psutil.process_iter(["cmdline"]))
    finally:
        run.send_signal(signal.SIGKILL)
    out = contained.finish(run).out
    wait_until(lambda: not real_engine.containers_in(contained.root))
    assert ("--env=HF_TOKEN" in commands, SECRET in commands) == (True, False)
    assert files_with_secret(out) == []


def test_a_container_knows_its_own_name_and_keeps_the_callers_groups_and_cores(contained):
    core = max(os.sched_getaffinity(0))
    contained.write({"test_a.py": f"""
        import os, pathlib, socket

        def test_name():
            with socket.create_server(("", 0)) as store:  # As `torchrun --standalone` does.
                socket.create_connection((socket.getfqdn(), store.getsockname()[1]), 5).close()
        def test_groups(): assert 4242 in os.getgroups()
        def test_cores(): assert os.sched_getaffinity(0) == {{{core}}}
        def test_processes():
            cgroup = pathlib.Path("/sys/fs/cgroup")
            (limit,) = [*cgroup.glob("pids.max"), *cgroup.glob("pids/pids.max")]
            assert limit.read_text() != "2048\\n"
    """})  # fmt: skip
    words = ["taskset", "-c", str(core), sys.executable, "-m", "kernlane", "run", "cpu", "--out", "out"]
    options = {"cwd": contained.root, "env": contained.environment(), "stderr": subprocess.PIPE, "text": True}
    outcome = contained.finish(
        subprocess.Popen([*words, "--engine", contained.engine], extra_groups=[4242], **options)
    )
    assert list(outcome.states.values()) == ["passed"] * 4


@pytest.fixture
def with_cards(contained, tmp_path):
    """Each card that the engine is asked for becomes a file in /cards. The toolkit does not know GPU-3."""
    if contained.engine == "podman":
        mount = {"hostPath": "/dev/null", "options": ["bind"]}
        devices = [
            {"name": f"GPU-{n}", "containerEdits": {"mounts": [mount | {"containerPath": f"/cards/GPU-{n}"}]}}
            for n in (0, 1, 2, 4)
        ]
        spec = json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
        # Podman 4 reads only the machine's own folders, so it gets a private view of one.
        in_view = f'mkdir -p /var/run/cdi && mount --bind {tmp_path}/cdi /var/run/cdi && exec "$0" "$@"'
        podman = f"""#!/bin/sh\nexec unshare --mount sh -c '{in_view}' {shutil.which("podman")} "$@"\n"""
        contained.write({"../cdi/nvidia.json": spec, "../bin/podman": podman})
        (tmp_path / "bin" / "podman").chmod(0o755)

    def set_up(*cards, gpu="H100"):
        machine = fake_gpus(*cards)
        path = f"{tmp_path / 'bin'}{os.pathsep}{contained.env.get('PATH', os.environ['PATH'])}"
        contained.env |= machine | {"PATH": path}
        return contained.configure(f"""{SMALL_STACK}
targets.h100 = {{stack = "small", gpu = "{gpu}", architecture = "{platform.machine()}"}}
mounts = ["{FAKES}:/fakes:ro"]
env = {{PYTHONPATH = "/fakes", FAKE_MACHINE = '{machine["FAKE_MACHINE"]}'}}
""")

    return set_up


def test_each_lane_is_given_its_own_cards_and_numbers_them_from_zero(with_cards):
    project = with_cards(*[H100] * 5).write({"test_a.py": """
        import os, pytest, torch

        @pytest.mark.requires(gpus=2)
        @pytest.mark.parametrize("number", range(2))
        def test_cards(number):
            first = torch.cuda.get_device_properties(0).uuid
            given = sorted(os.listdir("/cards"))
            pytest.fail(f"{given} as {os.environ['CUDA_VISIBLE_DEVICES']}, first {first}")
    """})  # fmt: skip
    project.env["CUDA_VISIBLE_DEVICES"] = "2,0,1,4"
    outcome = project.run(target="h100")
    assert {cell["message"].partition("\n")[0] for cell in outcome.cells.values()} == {
        "['GPU-0', 'GPU-2'] as 1,0, first 2",
        "['GPU-1', 'GPU-4'] as 0,1, first 1",
    }


def test_an_engine_that_cannot_pass_a_card_is_reported_in_its_own_words(with_cards):
    project = with_cards(*[H100] * 4).write({"test_a.py": "def test_a(): pass"})
    outcome = project.run(target="h100")
    cause = {"docker": "GPU-3: unknown device", "podman": "unresolvable CDI devices"}
    assert (outcome.code, cause[project.engine] in outcome.problems) == (3, True)


def test_a_desktop_card_is_kept_from_the_images_own_driver(with_cards):
    project = with_cards(H100 | {"name": "NVIDIA GeForce RTX 4090"}, gpu="RTX 4090")
    test = "import os\nCOMPAT = '/usr/local/cuda/compat'\n"
    test += "def test_a(): assert COMPAT in open('/proc/mounts').read() and not os.listdir(COMPAT)"
    assert project.write({"test_a.py": test}).run(target="h100").code == 0


@pytest.mark.parametrize("real_engine", [in_engine("docker")], indirect=True)
def test_without_buildx_doctor_and_the_build_say_so(real_engine, tmp_path):
    contained = real_engine.project(tmp_path)
    contained.configure(f'{SMALL_STACK}requirements = "more.txt"').write({"more.txt": "# never built"})
    contained.env["DOCKER_CONFIG"] = str(tmp_path)
    doctor = contained.command("doctor", "cpu", "--engine", contained.engine)
    if subprocess.run(["docker", "buildx"], env=contained.environment(), capture_output=True).returncode == 0:
        pytest.skip("this machine has buildx for every user")
    assert (doctor.code, "problem  builder      Docker has no buildx" in doctor.stdout) == (3, True)
    assert "Docker has no buildx" in contained.run().problems
