"""The shipped locks and Dockerfile, an image's name, and each engine's flags. No engine is needed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from kernlane.config.settings import load_project
from kernlane.engines.choose import RUNTIMES
from kernlane.engines.containers.docker_podman import Docker
from kernlane.engines.containers.image_inputs import read_recipe
from kernlane.engines.containers.lockfile import lock_path, locked_base, locked_versions
from kernlane.engines.containers.mirror import Mirror
from kernlane.engines.containers.relock import PACKAGES
from kernlane.engines.containers.runtime import Container, Mount
from pipeline.support.sandbox import REPOSITORY

PROJECT = load_project(REPOSITORY)
STACKS = PROJECT.table.stacks
DOCKERFILE = (REPOSITORY / "docker" / "Dockerfile").read_text()


@pytest.mark.parametrize("name", STACKS)
def test_a_lock_agrees_with_the_table(name):
    stack, lock = STACKS[name], lock_path(PROJECT, name).read_text()
    versions = locked_versions(lock)
    assert (versions["torch"], versions["triton"]) == (stack.torch, stack.triton)
    assert set(PACKAGES) <= set(versions)
    first, second, *rest = lock.replace("\\\n", "").splitlines()
    assert f"for {' and '.join(stack.architectures)}." in first
    assert second == f"# base: {locked_base(lock, stack.base)}"
    assert all(re.fullmatch(r"[\w.-]+==[^/]+--hash=sha256:[0-9a-f]{64}", line) for line in rest)


@pytest.mark.parametrize("name", sorted(set(STACKS) - {"cpu"}))
def test_a_cuda_stack_has_the_toolkit_that_its_torch_was_built_for(name):
    major, minor = re.fullmatch(
        r"docker.io/nvidia/cuda:(\d+)\.(\d+)\.\d+-devel-\S+", STACKS[name].base
    ).groups()
    versions = locked_versions(lock_path(PROJECT, name).read_text())
    runtime = versions.get("nvidia-cuda-runtime") or versions["nvidia-cuda-runtime-cu12"]
    assert (name, runtime.rpartition(".")[0]) == (f"cu{major}{minor}", f"{major}.{minor}")


def test_the_dockerfile_and_the_locks_serve_the_whole_table():
    assert {path.stem for path in (REPOSITORY / "docker" / "locks").iterdir()} == set(STACKS)
    assert f"ARG BASE_IMAGE={STACKS['cpu'].base}\nFROM ${{BASE_IMAGE}}\n" in DOCKERFILE
    assert {*re.findall(r"^COPY (\S+)", DOCKERFILE, re.MULTILINE), "Dockerfile"} == set(
        read_recipe(PROJECT, "cpu", None).context
    )
    for target in PROJECT.table.targets.values():
        assert target.architecture in (None, *STACKS[target.stack].architectures)


def test_the_name_changes_with_each_input_and_with_nothing_else(sandbox):
    sandbox.configure('requirements = "more.txt"\nstacks.own = {dockerfile = "Own", lock = "own.txt"}')
    sandbox.write({"more.txt": "", "Own": "FROM a", "own.txt": ""})

    def name(base=None):
        return read_recipe(load_project(sandbox.root), "own", base).name

    names = [name(), name("other:1")]
    sandbox.write({"test_a.py": "def test_a(): pass"})
    assert name() == names[0]
    for file in ("more.txt", "Own", "own.txt"):
        sandbox.write({file: "# edited"})
        names.append(name())
    assert len(set(names)) == 5


def test_a_digest_counts_only_for_the_tag_that_it_was_resolved_from():
    pinned = f"example.com/base:1@sha256:{'0' * 64}"
    assert locked_base(f"# base: {pinned}\n", "example.com/base:1") == pinned
    assert locked_base(f"# base: {pinned}\n", "example.com/base:2") == "example.com/base:2"


@pytest.mark.parametrize("login", ["me:s%40cret", "s%40cret", "s%40cret:"])
def test_a_password_or_token_is_hidden(login):
    assert Mirror(f"https://{login}@example.com/simple", b"").redact("s%40cret s@cret") == "**** ****"


TOKEN = "0123456789abcdefTOKEN"


@pytest.mark.parametrize(
    "index",
    [f"{TOKEN}:x-oauth-basic@example.com/simple", f"example.com/{TOKEN}/simple", f"example.com/?key={TOKEN}"],
)
def test_a_long_token_is_hidden_wherever_it_stands(index):
    assert Mirror(f"https://{index}", b"").redact(f"User for {TOKEN}: simple") == "User for ****: simple"


def test_the_login_of_any_url_is_hidden():
    assert Mirror("", b"").redact("via http://me:pw@proxy:3128/a@b") == "via http://****@proxy:3128/a@b"


CONTAINER = Container(
    "name", "image:1", ("python3",), Path("/src"), (Mount(Path("/src"), Path("/src")),), Path("/scratch"),
    {"CUDA_VISIBLE_DEVICES": "A,B"}, ("A", "B"), (),
)  # fmt: skip


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("docker", ["--gpus", '"device=A,B"']),
        ("podman", ["--device=nvidia.com/gpu=A", "--device=nvidia.com/gpu=B"]),
        ("apptainer", ["--nv"]),
    ],
)
def test_cards_are_passed_in_each_engines_own_way(engine, flags, monkeypatch, tmp_path):
    monkeypatch.setattr(Docker, "_is_rootless", False)
    monkeypatch.setattr(Docker, "_uses_cdi", False)

    def words(**changes):
        found = RUNTIMES[engine].invocation(replace(CONTAINER, scratch=tmp_path, **changes)).words
        return [word for word in found if "NVIDIA_VISIBLE_DEVICES" not in word]

    plain = words(gpus=())
    assert [word for word in words() if word not in plain] == flags
    assert [word for word in words(device_flags=("--own",)) if word not in plain] == ["--own"]
    assert "--network=none" in plain
    assert not re.search("privileged|=host", " ".join(plain))


def test_apptainer_is_started_with_no_proxy_to_pass_on(tmp_path):
    env = RUNTIMES["apptainer"].invocation(replace(CONTAINER, scratch=tmp_path)).env
    assert (env["https_proxy"], env["HTTPS_PROXY"], env["ALL_PROXY"]) == ("", "", "")


@pytest.mark.parametrize(
    ("settings", "words", "complaint"),
    [
        ("", "build cpu --push", "--push needs a registry"),
        ("", "build cpu --engine host", "the host engine has no image"),
        ("", "run cpu --stack cu13", "unknown stack 'cu13'; did you mean"),
        ("", "run cpu --engine host --base-image a", "--base-image is for a container"),
        ("", "build cpu --base-image me:pw@host/a", "write it as [HOST/]NAME"),
        ('registry = "https://me:pw@host"', "build cpu", "with no scheme and no password"),
        ('stacks.cpu.torch = "2.0.0"', "build cpu", "not 2.0.0; refresh it"),
        ('stacks.cpu.architectures = ["riscv64"]', "build cpu", "choose another with --stack"),
        ("stacks.own = {}", "build cpu --stack own", "has no base image"),
        ('requirements = "absent.txt"', "build cpu", "absent.txt cannot be read"),
    ],
)
def test_bad_input_gets_one_line(sandbox, refusal, settings, words, complaint):
    sandbox.configure(settings)
    line = refusal(*words.split())
    assert complaint in line
    assert ":pw@" not in line
