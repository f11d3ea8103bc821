"""Runs, replays and images in real Docker and Podman. `.ci/containers` sets them up."""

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
from pipeline.support.containers import BASE, SMALL_STACK
from pipeline.support.sandbox import wait_until


def build(project, *words):
    return project.command("build", "cpu", "--engine", project.engine, *words)


def test_a_sharded_run_is_confined_and_survives_a_crash(contained, small_image):
    contained.env["HOST_SECRET"] = "1"
    contained.write({"test_a.py": """
        import os, pathlib, socket, pytest

        def test_crash(): os.abort()
        def test_no_network(): assert [name for _, name in socket.if_nameindex()] == ["lo"]
        def test_no_host_environment(): assert "HOST_SECRET" not in os.environ
        def test_home(): (pathlib.Path.home() / "file").touch()
        def test_cache(): pathlib.Path(os.environ["TRITON_CACHE_DIR"], "kernel").touch(exist_ok=False)
        def test_source():
            with pytest.raises(OSError, match="Read-only"): open("file", "w")
    """})  # fmt: skip
    outcome = contained.run("--shards", 2, workers=2)
    assert [test for test, state in outcome.states.items() if state != "passed"] == ["test_a.py::test_crash"]
    assert (outcome.code, len(outcome.states)) == (1, 6)
    assert "SIGABRT" in outcome.cells["test_a.py::test_crash"]["message"]
    assert [(s["engine"], s["image"]) for s in outcome.matrix["columns"]["cpu"]["shards"]] == [
        (contained.engine, small_image)
    ] * 2
    assert "building" not in outcome.stderr
    assert {path.stat().st_uid for path in outcome.out.rglob("*")} == {os.getuid()}
    cached = contained.run("test_a.py::test_cache")
    assert "FileExistsError" in cached.cells["test_a.py::test_cache"]["message"]


def test_no_proxy_is_passed_on_unless_the_settings_say_so(contained, tmp_path):
    proxy = "http://me:hunter2@proxy.invalid"
    proxies = {f"{kind}Proxy": proxy for kind in ("http", "https", "ftp", "all")}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    contained.env |= {"DOCKER_CONFIG": str(tmp_path), "https_proxy": proxy, "ftp_proxy": "wanted"}
    test = "import os\ndef test_a(): assert 'hunter2' not in str(os.environ)"
    test += " and os.environ['ftp_proxy'] == 'wanted'"
    contained.configure(f'{SMALL_STACK}pass_env = ["ftp_proxy"]').write({"test_a.py": test})
    assert contained.run().states == {"test_a.py::test_a": "passed"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_cancel_or_a_kill_leaves_no_container(contained, real_engine, number):
    contained.write({"test_a.py": "import time\ndef test_a(): pass\ndef test_b(): time.sleep(600)"})
    run = contained.start("run", "cpu", "--engine", contained.engine, "--workers", 1)
    try:
        wait_until(
            lambda: any(">>> test_a.py::test_b" in log.read_text() for log in contained.root.rglob("gw0.log"))
        )
        assert len(real_engine.containers_in(contained.root)) == 1
    finally:
        run.send_signal(number)
    outcome = contained.finish(run)
    if number == signal.SIGINT:
        assert outcome.states == {"test_a.py::test_a": "passed", "test_a.py::test_b": "missing"}
    else:
        wait_until(lambda: not real_engine.containers_in(contained.root))


def test_a_failure_is_replayed_and_bisected_in_its_image(contained, small_image):
    test = "test_a.py::test_a"
    suite = "import limit, sys\ndef test_a(): assert limit.VALUE < 2, sys.prefix"
    good = contained.commit({"test_a.py": suite, "limit.py": "VALUE = 0"})
    commits = [contained.commit({"limit.py": f"VALUE = {value}"}) for value in (1, 2, 3)]
    contained.run(out="../run")
    contained.commit({"limit.py": "VALUE = 0"})

    again = contained.command("repro", "../run", test)
    assert (again.code, "AssertionError: /opt/venv" in again.stdout) == (1, True)
    assert f"in {small_image}\nsource, stack, card and driver are as in the run" in again.stdout
    assert (
        f"first bad commit: {commits[1]}"
        in contained.command("bisect", "../run", test, "--good", good).stdout
    )

    words = [sys.executable, "-m", "kernlane", "repro", "../run", test, "--shell"]
    script = f"python3 -m pytest -p kernlane.testing.plugin --kernlane {test}"
    options = {"cwd": contained.root, "env": contained.environment(), "capture_output": True, "text": True}
    assert "AssertionError: /opt/venv" in subprocess.run(words, input=script, **options).stdout


def test_a_private_index_is_used_and_its_password_reaches_no_layer_log_or_manifest(
    contained, real_engine, tmp_path
):
    password = secrets.token_hex()
    contained.configure(f'{SMALL_STACK}requirements = "more.txt"')
    contained.write({"more.txt": f"private  # {tmp_path}", "test_a.py": "def test_a(): import private"})
    with servers.private_index(tmp_path, password) as (url, certificate):
        contained.env |= {"KERNLANE_INDEX_URL": url, "KERNLANE_CA_BUNDLE": str(certificate)}
        outcome = contained.run()
    assert outcome.code == 0
    assert password not in outcome.stdout + outcome.stderr
    name = f"localhost/{outcome.matrix['columns']['cpu']['shards'][0]['image']}"
    real_engine("save", "--output", outcome.out / "layers.tar", name)
    real_engine("rmi", name)

    def holds(text):
        return subprocess.call(["grep", "-rqF", text, outcome.out]) == 0

    assert (holds("Name: private"), holds(password)) == (True, False)
    shutil.rmtree(outcome.out)


def test_an_image_that_departs_from_its_pins_stops_the_run(contained, real_engine, small_image):
    contained.configure('stacks.own = {dockerfile = "Own", torch = "2.11.0"}\ntargets.cpu.stack = "own"')
    outcome = contained.write({"Own": f"FROM localhost/{small_image}"}).run()
    assert (outcome.code, "has torch absent, not 2.11.0" in outcome.problems) == (3, True)
    real_engine("rmi", f"localhost/{re.search(r'kernlane-own:[0-9a-f]+', outcome.problems)[0]}")


def test_a_failed_build_shows_its_output_and_leaves_the_run_incomplete(contained):
    contained.configure('stacks.own.dockerfile = "Own"\ntargets.cpu.stack = "own"')
    outcome = contained.write({"Own": f"FROM {BASE}\nRUN echo no such $((1 + 1)); false"}).run()
    assert (outcome.code, "cannot build kernlane-own:" in outcome.problems) == (3, True)
    assert re.search(r"\| .*no such 2", outcome.stderr)


def test_one_machine_pushes_another_pulls_and_the_digest_can_be_pinned(real_engine, tmp_path, monkeypatch):
    project = real_engine.project(tmp_path).write(
        {"Own": f"FROM scratch\nCOPY lock.txt /{secrets.token_hex()}"}
    )
    with servers.registry(tmp_path) as address:
        trust = tmp_path / ".config" / "containers" / "registries.conf"
        trust.parent.mkdir(parents=True)
        trust.write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
        project.env["CONTAINERS_REGISTRIES_CONF"] = str(trust)
        project.configure(f'registry = "{address}/ci"\nstacks.own.dockerfile = "Own"')
        pushed = build(project, "--stack", "own", "--push")
        assert (pushed.code, "building" in pushed.stderr) == (0, True)
        local, remote = (f"{host}/{pushed.stdout.strip()}" for host in ("localhost", f"{address}/ci"))
        built = real_engine("inspect", "--format", "{{.Id}}", local)
        real_engine("rmi", local, remote)

        pulled = build(project, "--stack", "own")
        assert (pulled.code, "building" in pulled.stderr) == (0, False)
        assert real_engine("inspect", "--format", "{{.Id}}", local) == built
        digests = real_engine("inspect", "--format", "{{.RepoDigests}}", remote)
        real_engine("rmi", local, remote)
        monkeypatch.setenv("HOME", str(tmp_path))
        pinned = pinned_base(remote, "")
        assert f"{address}/ci/kernlane-own@{pinned.removeprefix(f'{remote}@')}" in digests
    assert pinned_base(remote, f"# base: {pinned}\n") == pinned  # The registry is gone now.


def test_a_bundle_of_certificates_may_be_larger_than_a_build_secret(contained, real_engine, tmp_path):
    certificate = f"-----BEGIN CERTIFICATE-----\n{'A' * 1000}\n-----END CERTIFICATE-----\n"
    key = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n"
    (tmp_path / "large.pem").write_text(key + certificate * 600)
    contained.env["KERNLANE_CA_BUNDLE"] = str(tmp_path / "large.pem")
    check = f'test "$(grep -c BEGIN /run/secrets/ca)" = 600 # {tmp_path}'
    dockerfile = f"FROM {BASE}\nRUN --mount=type=secret,id=ca --mount=type=secret,id=pip {check}"
    contained.configure('stacks.own.dockerfile = "Own"').write({"Own": dockerfile})
    built = build(contained, "--stack", "own")
    assert built.code == 0
    real_engine("rmi", f"localhost/{built.stdout.strip()}")
