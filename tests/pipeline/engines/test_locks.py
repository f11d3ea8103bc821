"""`kernlane lock` with the real uv, against an index on loopback."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kernlane.cli import main
from kernlane.config.settings import load_project
from kernlane.engines.containers.image_inputs import read_recipe
from kernlane.engines.containers.lockfile import locked_versions
from kernlane.engines.containers.relock import PACKAGES
from kernlane.sessions import Environments
from kernlane.util.errors import UsageError
from pipeline.support import containers
from pipeline.support.index import package_index
from pipeline.support.sandbox import Sandbox

SETTINGS = """
    requirements = "extra.txt"
    needs_gpu = true
    fleet.h100 = {}
    stacks.cu130.torch = "9.0"
"""


@pytest.fixture
def index(tmp_path_factory, sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.root)
    sandbox.configure(SETTINGS).write({"extra.txt": "transformers>=4.45\n"})
    with package_index(tmp_path_factory.mktemp("index")) as served:
        monkeypatch.setenv("KERNLANE_INDEX_URL", served.url)
        monkeypatch.setenv("UV_CACHE_DIR", str(served.folder / ".cache"))
        for name in (*PACKAGES, "tokenizers", "triton", "einops"):
            served.publish(name, "1")
        served.publish("torch", "9.0", "triton==1")
        for version in ("4.45", "4.50"):
            served.publish("transformers", version, "tokenizers")
        yield served


def lock(*words):
    return main(["lock", "--no-digest", *words])


def context(sandbox, variant=None):
    return read_recipe(load_project(sandbox.root).with_variant(variant), "cu130", None).context


def versions(sandbox, variant=None):
    return locked_versions(context(sandbox, variant)["lock.txt"])


def test_a_new_torch_and_the_requirements_are_locked_in_the_project_and_pip_takes_the_lock(sandbox, index):
    with pytest.raises(UsageError, match="refresh it with `kernlane lock cu130`"):
        context(sandbox)
    digest = index.publish("transformers", "4.51", "tokenizers")
    assert lock() == 0

    (file,) = (sandbox.root / "kernlane-locks").iterdir()
    assert (file.name, digest in file.read_text(), index.url in file.read_text()) == (
        "cu130.txt",
        True,
        False,
    )
    assert context(sandbox)["lock.txt"] == file.read_text()
    assert context(sandbox)["requirements.txt"] == ""
    own = {"torch": "9.0", "triton": "1", "transformers": "4.51", "tokenizers": "1"}
    assert versions(sandbox) == dict.fromkeys(PACKAGES, "1") | own
    pip = [sys.executable, "-m", "pip", "install", "--require-hashes", "--no-deps", "--no-cache-dir"]
    env = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": index.url, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    subprocess.run([*pip, "--target=site", "--requirement", file], env=env, check=True)
    assert sandbox.lines("site/transformers.py") == ["__version__ = '4.51'"]


def test_versions_stay_until_an_upgrade_and_changed_requirements_need_a_new_lock(sandbox, index):
    lock()
    index.publish("transformers", "5.0")
    sandbox.write({"extra.txt": "transformers>=4.45\neinops"})
    with pytest.raises(UsageError, match="other requirements, starting at 'einops'"):
        context(sandbox)
    lock("CU130")
    assert versions(sandbox).items() >= {"transformers": "4.50", "einops": "1"}.items()
    lock("--upgrade")
    assert versions(sandbox)["transformers"] == "5.0"


def test_a_comment_or_another_editor_needs_no_new_lock(sandbox, index):
    lock()
    before = context(sandbox)
    (sandbox.root / "extra.txt").write_bytes(
        "\ufeff# Für Modelle \\\r\n\r\ntransformers\\\r\n>=4.45  # why".encode()
    )
    file = sandbox.root / "kernlane-locks" / "cu130.txt"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert context(sandbox) == before


def test_a_variants_requirements_replace_the_projects_in_a_lock_of_its_own(sandbox, index):
    sandbox.write({"extra.txt": "einops\ntransformers==4.50", "old.txt": "Transformers==4.45"})
    lock()
    sandbox.configure(SETTINGS + "variants.old.requirements = 'old.txt'")
    with pytest.raises(UsageError, match="refresh it with `kernlane lock cu130`"):
        context(sandbox, "old")
    lock()
    assert versions(sandbox)["transformers"] == "4.50"
    assert versions(sandbox, "old") == versions(sandbox) | {"transformers": "4.45"}


def test_a_package_from_git_is_pinned_by_its_commit(sandbox, index, tmp_path_factory, monkeypatch):
    package = Sandbox(tmp_path_factory.mktemp("package"))
    commit = package.commit({"pyproject.toml": "[project]\nname='ops'\nversion='1'\ndependencies=['einops']"})
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{package.root.as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", f"{index.url}ops")
    sandbox.write({"extra.txt": f"ops @ git+{index.url}ops"})
    assert lock() == 0
    assert context(sandbox)["requirements.txt"] == f"ops @ git+{index.url}ops@{commit}\n"
    assert versions(sandbox)["einops"] == "1"


def test_the_cpu_session_takes_the_locked_versions(sandbox, index):
    sandbox.configure("requirements = 'extra.txt'\nstacks.cpu.torch = '9.0'")
    sandbox.write({".nox/cpu-stack/bin/python": "", ".nox/cpu-stack/bin/pip": ""})
    lock()
    calls = []
    Environments(load_project(sandbox.root), (), None).cpu_stack(
        SimpleNamespace(run=lambda *w: calls.extend(w))
    )
    assert {"transformers==4.50", "triton==1"} <= set(sandbox.lines(calls[calls.index("--constraint") + 1]))
    assert "triton" in calls


def test_no_registry_is_asked_when_that_is_turned_off_and_the_old_digest_stays(sandbox, index, monkeypatch):
    sandbox.configure(SETTINGS + "stacks.cu130.base = 'localhost/cuda:13.0'")
    sandbox.write({"bin/skopeo": "#!/bin/sh\necho asked | tee -a asked\n"})
    (sandbox.root / "bin" / "skopeo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{sandbox.root / 'bin'}:{os.environ['PATH']}")
    main(["lock"])
    lock()
    assert sandbox.lines("asked") == ["asked"]
    assert read_recipe(load_project(sandbox.root), "cu130", None).base.startswith(
        "localhost/cuda:13.0@sha256:"
    )


def test_unlocked_requirements_and_a_base_of_another_cuda_get_a_warning(sandbox, index, capsys):
    index.publish("nvidia-cuda-runtime-cu12", "12.8")
    index.publish("torch", "9.0", "nvidia-cuda-runtime-cu12")
    lock()
    assert "this torch is for CUDA 12.8, and the base has CUDA 13" in capsys.readouterr().err
    assert (
        read_recipe(load_project(sandbox.root), "cpu", None).context["requirements.txt"].startswith("trans")
    )
    assert "not pinned in the image; run `kernlane lock cpu`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "words", "code", "complaint"),
    [
        ({}, ["cu13"], 2, "unknown stack 'cu13'; did you mean"),
        ({"extra.txt": "-r other.txt"}, [], 2, "names a file"),
        ({"extra.txt": "-e ."}, [], 2, "names a file"),
        ({"kernlane-locks/cu130.txt": "torch==9.0"}, [], 2, "kernlane did not write"),
        ({"extra.txt": "triton>1"}, [], 3, "triton>1"),
        ({"extra.txt": "intel-only"}, [], 3, "lacks a wheel for aarch64 (take that out of architectures"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_lock(sandbox, index, capsys, files, words, code, complaint):
    index.publish("intel-only", "1", platform="manylinux_2_28_x86_64")
    before = sandbox.write(files).lines("kernlane-locks/cu130.txt")
    assert lock(*words) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert sandbox.lines("kernlane-locks/cu130.txt") == before


OURS, THEIRS = "add_sessions(Path.cwd())\n", "@nox.session\ndef lock(session):\n    'Theirs.'\n"


@pytest.mark.parametrize("noxfile", [OURS, THEIRS + OURS, OURS + THEIRS])
def test_the_session_leaves_its_name_to_the_projects_own(sandbox, noxfile):
    imports = "import nox\nfrom pathlib import Path\nfrom kernlane.sessions import add_sessions\n"
    sandbox.write({"noxfile.py": imports + noxfile})
    listed, warnings = sandbox.python("-m", "nox", "--list", "--json").communicate()
    described = {
        row["session"]: row["description"][:6] for row in json.loads(listed) if "lock" in row["session"]
    }
    assert described == (
        {"lock": "Pin th"} if noxfile == OURS else {"lock": "Theirs", "kernlane-lock": "Pin th"}
    )
    assert warnings == ""


def test_a_variants_image_holds_exactly_its_lock(contained):
    contained.configure(f"""
        requirements = "extra.txt"
        stacks.own = {{ base = "{containers.BASE}" }}
        targets.cpu.stack = "own"
        variants.old.requirements = "old.txt"
    """)
    test = "import einops\ndef test(): assert einops.__version__ == '0.7.0'"
    contained.write({"extra.txt": "einops>=0.8", "old.txt": "einops<0.8", "test_a.py": test})
    assert contained.command("lock", "--no-digest").code == 0
    outcome = contained.run("--variant", "old")
    assert (outcome.code, list(outcome.matrix["columns"])) == (0, ["cpu-old"])
    installed = json.loads((outcome.out / "shard-1-of-1" / "manifest.json").read_text())["packages"]
    locked = locked_versions((contained.root / "kernlane-locks" / "own+old.txt").read_text())
    del installed["pip"], locked["colorama"]  # The one comes with Python, and the other is for Windows.
    assert installed == locked
