"""Which engine a run takes, and what it says of those that do not work. Scripts stand for the engines."""

import platform
import shutil

import pytest

from kernlane.engines.choose import first_working_runtime
from kernlane.engines.containers import docker_podman
from kernlane.util.text import last_line
from pipeline.support.sandbox import H100, fake_gpus

DENIED = "permission denied while trying to connect to the Docker daemon socket"
BROKEN, WORKING = f"echo '{DENIED}' >&2; exit 1", "echo /storage"


@pytest.fixture
def install(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)

    def call(**scripts):
        for name, script in scripts.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        return {"PATH": str(folder)}

    return call


@pytest.mark.parametrize(
    ("engine", "scripts", "cause"),
    [
        ("auto", {"docker": BROKEN}, DENIED),
        ("auto", {"docker": f'[ "$1" = info ] || {{ {BROKEN}; }}'}, DENIED),
        ("container", {}, "no container engine is installed"),
    ],
)
def test_a_gpu_run_does_not_fall_back_to_the_host(sandbox, install, engine, scripts, cause):
    sandbox.configure(f'targets.h100.architecture = "{platform.machine()}"')
    sandbox.write({"test_a.py": "def test_a(): pass"}).env = fake_gpus(H100) | install(**scripts)
    outcome = sandbox.kernlane("run", "h100", "--engine", engine)
    assert (outcome.code, cause in outcome.problems) == (3, True)


def test_another_engine_with_the_same_image_may_stand_in_and_the_error_is_shown(install, capsys):
    install(docker=BROKEN, podman=WORKING)
    assert first_working_runtime().name == "podman"
    assert DENIED in capsys.readouterr().err


def test_under_slurm_apptainer_comes_first(install, monkeypatch):
    install(docker=WORKING, podman=WORKING, apptainer=WORKING)
    assert first_working_runtime().name == "docker"
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert first_working_runtime().name == "apptainer"


@pytest.mark.parametrize(
    ("hook", "folders", "flag", "lack"),
    [
        (True, "[/etc/cdi]", "--gpus", ""),
        (False, "[/etc/cdi]", "--device=nvidia.com/gpu=A", ""),
        (False, "[]", "--gpus", "this Docker does not read CDI files"),
    ],
)
def test_a_cdi_file_serves_only_a_docker_that_reads_it(
    install, monkeypatch, tmp_path, hook, folders, flag, lack
):
    install(docker=f"echo '{folders}'", **({"nvidia-container-runtime-hook": ""} if hook else {}))
    (tmp_path / "nvidia.yaml").write_text("kind: nvidia.com/gpu")
    monkeypatch.setattr(docker_podman, "_CDI_FOLDERS", [tmp_path])
    docker = docker_podman.Docker()
    assert (docker.gpu_flags(["A"])[0], (docker.lacks_for_gpus() or "").partition(";")[0]) == (flag, lack)


@pytest.mark.parametrize(
    "output",
    [
        "docker: no such device\n\nRun 'docker run --help' for more information\n",
        "docker: no such device\nSee 'docker run --help'.\n",
        "no such device\n\nUsage:  docker build [OPTIONS] PATH\n\nRun 'docker build --help' for more",
        "ERROR: no such device\n\nView build details: docker-desktop://dashboard/build/1\n",
        f"docker: {'failed to create task: ' * 30}no such device",
    ],
)
def test_an_engines_complaint_keeps_its_cause(output):
    assert last_line(output).endswith("no such device")
