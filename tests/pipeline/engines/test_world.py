"""`env`, `--env` and `pass_env` on the host. test_container_world.py has what needs a container."""

import json

import pytest

from kernlane.config.world import World
from kernlane.util.masking import Mask
from pipeline.support.sandbox import text_of

SECRET = "hf_Zq81LmNw0xYtR5vB7cKd93JsUeHa46PoGi"
LEAKY_TESTS = """
    import os, sys, pytest
    TOKEN = os.environ["HF_TOKEN"]
    print("importing with", TOKEN)
    def test_prints():
        print(TOKEN); os.system("echo $HF_TOKEN >&2")
    def test_traceback():
        assert {"token": TOKEN} == {}
    def test_skips():
        pytest.skip(f"{TOKEN} is refused")
    @pytest.mark.xfail(reason=TOKEN)
    def test_xfails():
        assert False
    def test_crashes():
        print(TOKEN); os.abort()
"""


def manifest(outcome):
    return json.loads(next(outcome.out.glob("shard-*/manifest.json")).read_text())


def shows_secret(text):
    return SECRET[:8] in text or SECRET[-8:] in text


def files_with_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and shows_secret(text_of(path))]


def assert_no_leak(outcome):
    assert files_with_secret(outcome.out) == []
    assert not shows_secret(outcome.stdout + outcome.stderr)


def test_env_reaches_the_tests_and_is_recorded_and_a_secret_only_by_name(sandbox):
    sandbox.configure('env = { A = "settings", B = "x y", OMP_NUM_THREADS = "7" }\npass_env = ["HF_*"]')
    sandbox.env |= {"HF_TOKEN": SECRET, "CI": "true", "A": "caller"}
    check = f"""
    def test_env():
        assert [os.environ[name] for name in ("A", "B", "OMP_NUM_THREADS")] == ["a=b", "x y", "7"]
        assert len(TOKEN) == {len(SECRET)}
    """
    outcome = sandbox.write({"test_a.py": LEAKY_TESTS + check}).run("--env", "A=a=b")
    assert outcome.states["test_a.py::test_env"] == "passed"
    assert set(outcome.states.values()) == {"passed", "failed", "skipped", "xfailed", "crashed"}
    assert manifest(outcome)["env"] == {"A": "a=b", "B": "x y", "OMP_NUM_THREADS": "7"}
    assert {"CI", "HF_TOKEN"} <= set(manifest(outcome)["passed_env"])
    assert "*" * len(SECRET) in outcome.cells["test_a.py::test_skips"]["message"]
    assert_no_leak(outcome)

    resumed = sandbox.run("--resume", "--env", "A=other")
    assert resumed.code == 2
    assert "had another env" in resumed.stderr


def test_a_secret_in_an_id_is_refused(sandbox):
    sandbox.configure('pass_env = ["HF_TOKEN"]').env["HF_TOKEN"] = SECRET
    test = "import os, pytest\n@pytest.mark.parametrize('t', [os.environ['HF_TOKEN']])\ndef test_a(t): pass"
    outcome = sandbox.write({"test_a.py": test}).run()
    assert outcome.code == 2
    assert "holds the value of HF_TOKEN" in outcome.stderr
    assert_no_leak(outcome)


@pytest.mark.parametrize(
    ("name", "value", "text", "masked"),
    [
        ("NCCL_DEBUG", "INFO", "NCCL INFO", "NCCL INFO"),
        ("DB_PASSWORD", "hunter2", "is hunter2.", "is *******."),
        ("DATA", "/data/models", "/data/models in /data/mode", "************ in /data/mode"),
        ("API_KEY", "abcdefghijklmnopqrst", "'abcdefghi...mnopqrst'", "'*********...********'"),
        ("PEM", "first line\nsecond line", repr("first line\nsecond line"), "'**********\\n***********'"),
        ("WORD", 'back\\slash"é', json.dumps('back\\slash"é'), f'"{"*" * 19}"'),
    ],
)
def test_masking(monkeypatch, name, value, text, masked):
    monkeypatch.setenv(name, value)
    assert Mask([name]).text(text) == masked


def test_a_pattern_passes_nothing_that_belongs_to_the_machine_or_the_column(monkeypatch):
    monkeypatch.setattr("os.environ", dict.fromkeys(["PATH", "TRITON_INTERPRET", "A", "B", "CI"], "1"))
    assert World({"B": "2"}, ("*",)).passed == ("A", "CI")
    assert World().passed == ("CI",)


@pytest.mark.parametrize(
    ("settings", "words", "cause"),
    [
        ("env = { A = 1 }", [], "env.A must be a string"),
        ('env = { TRITON_INTERPRET = "1" }', [], "TRITON_INTERPRET cannot be set"),
        (f'pass_env = ["HF_TOKEN={SECRET}"]', [], "pass_env takes only names"),
        ('mounts = ["/data"]', [], "write each as SOURCE:TARGET"),
        ('mounts = ["/data:data"]', [], "begin it with / or ~/"),
        ('caches = ["~/a"]\nmounts = ["b:~/a/"]', [], "name ~/a twice"),
        ("", ["--env", SECRET], "NAME=VALUE"),
        ("", ["--env", "CUDA_VISIBLE_DEVICES=0"], "CUDA_VISIBLE_DEVICES cannot be set"),
        (
            'pass_env = ["HF_TOKEN"]',
            ["--env", f"URL=https://{SECRET}@host"],
            "URL holds the value of HF_TOKEN",
        ),
    ],
)
def test_bad_settings_name_their_cause(sandbox, settings, words, cause):
    sandbox.configure(settings).env["HF_TOKEN"] = SECRET
    outcome = sandbox.run(*words)
    assert outcome.code == 2
    assert cause in outcome.stderr
    assert SECRET not in outcome.stderr
