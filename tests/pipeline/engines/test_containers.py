"""Real Podman, with the shipped Dockerfile and a stack of pytest alone. `.ci/containers` sets it up."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys

import pytest

from kernlane.engines.containers.relock import pinned_base
from pipeline.support import servers
from pipeline.support.sandbox import REPOSITORY, Sandbox, wait_until

BASE = os.environ.get("KERNLANE_TEST_BASE_IMAGE")
pytestmark = pytest.mark.skipif(not BASE, reason="needs Podman and a base image; run .ci/containers")

SMALL_STACK = f'stacks.small = {{base = "{BASE}", lock = "small.txt"}}\ntargets.cpu.stack = "small"\n'
PYTEST_PACKAGES = ("execnet", "iniconfig", "packaging", "pluggy", "pygments", "pytest", "pytest-xdist")


def podman(*words):
    return subprocess.check_output(["podman", *words], text=True).strip()


def containers():
    return [
        image
        for image in podman("ps", "--all", "--format", "{{.Image}}").split()
        if "kernlane-small" in image
    ]


def small_project(root):
    shipped = (REPOSITORY / "docker" / "locks" / "cpu.txt").read_text().replace("\\\n", "").splitlines()
    lock = [line for line in shipped if line.partition("==")[0] in PYTEST_PACKAGES]
    project = Sandbox(root / "project").configure(SMALL_STACK).write({"small.txt": "\n".join(lock)})
    project.engine = "podman"
    project.env = {
        "XDG_CACHE_HOME": str(root / "cache"),
        "KERNLANE_CA_BUNDLE": os.getenv("KERNLANE_CA_BUNDLE"),
    }
    return project


def build(project, *words):
    return project.command("build", "cpu", "--engine", "podman", *words)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    built = build(small_project(tmp_path_factory.mktemp("build")))
    assert built.code == 0
    yield built.stdout.strip()
    podman("rmi", f"localhost/{built.stdout.strip()}")


@pytest.fixture
def project(image, tmp_path):
    yield small_project(tmp_path)
    assert containers() == []


def test_a_sharded_run_is_confined_and_survives_a_crash(project, image):
    project.env["HOST_SECRET"] = "1"
    project.write({"test_a.py": """
        import os, pathlib, socket, pytest

        def test_crash(): os.abort()
        def test_no_network(): assert [name for _, name in socket.if_nameindex()] == ["lo"]
        def test_no_host_environment(): assert "HOST_SECRET" not in os.environ
        def test_home(): (pathlib.Path.home() / "file").touch()
        def test_cache(): pathlib.Path(os.environ["TRITON_CACHE_DIR"], "kernel").touch(exist_ok=False)
        def test_source():
            with pytest.raises(OSError, match="Read-only"): open("file", "w")
    """})  # fmt: skip
    outcome = project.run("--shards", 2, workers=2)
    assert [test for test, state in outcome.states.items() if state != "passed"] == ["test_a.py::test_crash"]
    assert (outcome.code, len(outcome.states)) == (1, 6)
    assert "SIGABRT" in outcome.cells["test_a.py::test_crash"]["message"]
    assert [(s["engine"], s["image"]) for s in outcome.matrix["columns"]["cpu"]["shards"]] == [
        ("podman", image)
    ] * 2
    assert "building" not in outcome.stderr
    assert {path.stat().st_uid for path in outcome.out.rglob("*")} == {os.getuid()}
    cached = project.run("test_a.py::test_cache")
    assert "FileExistsError" in cached.cells["test_a.py::test_cache"]["message"]


@pytest.mark.skipif(not shutil.which("docker"), reason="needs the Docker client")
def test_the_docker_client_passes_on_no_proxy_from_its_settings(project, tmp_path):
    proxies = {f"{kind}Proxy": "http://me:hunter2@proxy.invalid" for kind in ("http", "https", "ftp", "all")}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    project.write({"test_a.py": "import os\ndef test_a(): assert 'hunter2' not in str(os.environ)"})
    project.engine = "docker"
    socket = tmp_path / "api.sock"
    project.env |= {"DOCKER_CONFIG": str(tmp_path), "DOCKER_HOST": f"unix://{socket}"}
    with subprocess.Popen(["podman", "system", "service", "--time=0", f"unix://{socket}"]) as service:
        try:
            wait_until(socket.exists)
            assert project.run().states == {"test_a.py::test_a": "passed"}
        finally:
            service.terminate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_cancel_or_a_kill_leaves_no_container(project, number):
    project.write({"test_a.py": "import time\ndef test_a(): pass\ndef test_b(): time.sleep(600)"})
    run = project.start("run", "cpu", "--engine", "podman", "--workers", 1)
    try:
        wait_until(
            lambda: any(">>> test_a.py::test_b" in log.read_text() for log in project.root.rglob("gw0.log"))
        )
        assert len(containers()) == 1
    finally:
        run.send_signal(number)
    outcome = project.finish(run)
    if number == signal.SIGINT:
        assert outcome.states == {"test_a.py::test_a": "passed", "test_a.py::test_b": "missing"}
    else:
        wait_until(lambda: not containers())


def test_a_failure_is_replayed_and_bisected_in_its_image(project, image):
    test = "test_a.py::test_a"
    suite = "import limit, sys\ndef test_a(): assert limit.VALUE < 2, sys.prefix"
    good = project.commit({"test_a.py": suite, "limit.py": "VALUE = 0"})
    commits = [project.commit({"limit.py": f"VALUE = {value}"}) for value in (1, 2, 3)]
    project.run(out="../run")
    project.commit({"limit.py": "VALUE = 0"})

    again = project.command("repro", "../run", test)
    assert (again.code, "AssertionError: /opt/venv" in again.stdout) == (1, True)
    assert f"in {image}\nsource, stack, card and driver are as in the run" in again.stdout
    assert (
        f"first bad commit: {commits[1]}" in project.command("bisect", "../run", test, "--good", good).stdout
    )

    words = [sys.executable, "-m", "kernlane", "repro", "../run", test, "--shell"]
    script = f"python3 -m pytest -p kernlane.testing.plugin --kernlane {test}"
    options = {"cwd": project.root, "env": project.environment(), "capture_output": True, "text": True}
    assert "AssertionError: /opt/venv" in subprocess.run(words, input=script, **options).stdout


def test_a_private_index_is_used_and_its_password_reaches_no_layer_log_or_manifest(project, tmp_path):
    password = secrets.token_hex()
    project.configure(f'{SMALL_STACK}requirements = "more.txt"')
    project.write({"more.txt": f"private  # {tmp_path}", "test_a.py": "def test_a(): import private"})
    with servers.private_index(tmp_path, password) as (url, certificate):
        project.env |= {"KERNLANE_INDEX_URL": url, "KERNLANE_CA_BUNDLE": str(certificate)}
        outcome = project.run()
    assert outcome.code == 0
    assert password not in outcome.stdout + outcome.stderr
    name = f"localhost/{outcome.matrix['columns']['cpu']['shards'][0]['image']}"
    podman("save", "--quiet", "--output", outcome.out / "layers.tar", name)
    podman("rmi", name)

    def holds(text):
        return subprocess.call(["grep", "-rqF", text, outcome.out]) == 0

    assert (holds("Name: private"), holds(password)) == (True, False)
    shutil.rmtree(outcome.out)


def test_an_image_that_departs_from_its_pins_stops_the_run(project, image):
    project.configure('stacks.own = {dockerfile = "Own", torch = "2.11.0"}\ntargets.cpu.stack = "own"')
    outcome = project.write({"Own": f"FROM localhost/{image}"}).run()
    assert (outcome.code, "has torch absent, not 2.11.0" in outcome.problems) == (3, True)
    podman("rmi", f"localhost/{re.search(r'kernlane-own:[0-9a-f]+', outcome.problems)[0]}")


def test_a_failed_build_shows_its_output_and_leaves_the_run_incomplete(project):
    project.configure('stacks.own.dockerfile = "Own"\ntargets.cpu.stack = "own"')
    outcome = project.write({"Own": f"FROM {BASE}\nRUN echo no such $((1 + 1)); false"}).run()
    assert (outcome.code, "cannot build kernlane-own:" in outcome.problems) == (3, True)
    assert "| no such 2" in outcome.stderr


def test_one_machine_pushes_another_pulls_and_the_digest_can_be_pinned(tmp_path, monkeypatch):
    project = small_project(tmp_path).write({"Own": f"FROM scratch\nCOPY lock.txt /{secrets.token_hex()}"})
    with servers.registry(tmp_path) as address:
        trust = tmp_path / ".config" / "containers" / "registries.conf"
        trust.parent.mkdir(parents=True)
        trust.write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
        project.env["CONTAINERS_REGISTRIES_CONF"] = str(trust)
        project.configure(f'registry = "{address}/ci"\nstacks.own.dockerfile = "Own"')
        pushed = build(project, "--stack", "own", "--push")
        assert (pushed.code, "building" in pushed.stderr) == (0, True)
        local, remote = (f"{host}/{pushed.stdout.strip()}" for host in ("localhost", f"{address}/ci"))
        built = podman("inspect", "--format", "{{.Id}}", local)
        podman("rmi", local, remote)

        pulled = build(project, "--stack", "own")
        assert (pulled.code, "building" in pulled.stderr) == (0, False)
        assert podman("inspect", "--format", "{{.Id}}", local) == built
        pinned = f"{remote}@{podman('inspect', '--format', '{{.Digest}}', local)}"
        podman("rmi", local, remote)
        monkeypatch.setenv("HOME", str(tmp_path))
        assert pinned_base(remote, "") == pinned
    assert pinned_base(remote, f"# base: {pinned}\n") == pinned  # The registry is gone now.
