"""The target table, preflight, settings, and the one-line answers to bad input."""

import tomllib

import pytest

from kernlane.cli import main
from kernlane.config.settings import load_project
from kernlane.config.targets import load_table
from kernlane.model.hardware import Gpu, Machine
from kernlane.preflight.hardware_checks import check_machine, is_card_of
from kernlane.preflight.nvml import Board, visible
from kernlane.util.errors import CannotRunError
from pipeline.support.sandbox import REPOSITORY

TABLE = load_table()


@pytest.mark.parametrize(
    ("name", "capability", "targets"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), ["h100"]),
        ("NVIDIA H200", (9, 0), ["h200"]),
        ("NVIDIA GH200 480GB", (9, 0), ["gh200"]),
        ("NVIDIA H20-3e", (9, 0), ["h20"]),
        ("NVIDIA H800 PCIe", (9, 0), ["h800"]),
        ("NVIDIA A800-SXM4-80GB", (8, 0), ["a800"]),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), ["rtxpro6000"]),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), []),
        ("NVIDIA A100-SXM4-80GB", (8, 0), ["a100"]),
        ("NVIDIA L40S", (8, 9), ["l40s"]),
        ("NVIDIA GeForce RTX 4090", (8, 9), ["rtx4090"]),
        ("NVIDIA GB200", (10, 0), ["gb200"]),
        ("NVIDIA GB10", None, ["gb10"]),
        ("NVIDIA B200", (9, 0), []),
    ],
)
def test_a_card_is_known_by_name_and_capability(name, capability, targets):
    assert [row.name for row in TABLE.targets.values() if is_card_of(row, Gpu(name, capability))] == targets


@pytest.mark.parametrize(
    ("architecture", "driver", "complaint"),
    [
        ("x86_64", "570.86", "needs driver 580 or later .* found 570.86"),
        ("aarch64", "580.1", "found aarch64"),
    ],
)
def test_the_right_card_in_the_wrong_host_is_refused(architecture, driver, complaint):
    with pytest.raises(CannotRunError, match=complaint):
        check_machine(
            Machine(architecture, 8, driver, (Gpu("NVIDIA H100", (9, 0)),)), TABLE.find("h100"), TABLE
        )


@pytest.mark.parametrize(
    ("devices", "names"),
    [(None, "ab"), ("", ""), ("-1", ""), ("1, 0", "ba"), ("GPU-b", "b"), ("0,7,1", "a"), ("GPU-", "")],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(devices, names):
    gpus = [Board(Gpu("a", uuid="GPU-aaaa")), Board(Gpu("b", uuid="GPU-bbbb"))]
    assert "".join(gpu.name for gpu in visible(gpus, devices)) == names


def test_a_project_adds_and_overrides_targets(sandbox, monkeypatch, capsys):
    sandbox.configure("""
        targets.H100.stack = "cu132"
        targets.l4 = {gpu = "L4", capability = [8, 9], shared_bytes = 101376, stack = "cu128"}
    """)
    monkeypatch.chdir(sandbox.root)
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["targets"]) == 0
    rows = {
        words[0]: words
        for line in capsys.readouterr().out.splitlines()
        if (words := line.replace("│", "").split())
    }
    assert rows["h100"][:7] == ["h100", "H100", "9.0", "232,448", "x86_64", "cu132", "2.16.0"]
    assert rows["l4"][:4] == ["l4", "L4", "8.9", "101,376"]
    assert set(TABLE.targets) <= set(rows)


def test_settings_saved_on_windows_are_read(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes("[tool.kernlane]\r\nshards = 3\r\n".encode("utf-8-sig"))
    assert load_project(tmp_path).settings.shards == 3


@pytest.mark.parametrize("command", ["init h100", "run cpu"])
def test_settings_in_utf_16_are_refused_with_the_fix_and_left_alone(sandbox, refusal, command):
    settings, content = sandbox.root / "pyproject.toml", "[project]\r\n".encode("utf-16")
    settings.write_bytes(content)
    assert "is not UTF-8 at byte 0; save it as UTF-8" in refusal(*command.split())
    assert settings.read_bytes() == content


def test_version_is_the_projects(sandbox):
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    outcome = sandbox.command("--version")
    assert (outcome.code, outcome.stdout) == (0, f"kernlane {declared}\n")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("nanfill = true", "unknown key 'nanfill'; did you mean 'nan_fill'?"),
        ("shards = true", "tool.kernlane.shards must be a whole number, not True"),
        ("shards = 0", "shards must be 1 or more"),
        ("timeout = nan", "timeout must be above 0"),
        ("paths = [", "is not valid TOML"),
        ('scripts = ["gates/*.py"]', "'gates/*.py' matches nothing"),
        ('paths = [".."]', "'..' is no path in"),
        ('paths = ["a\\u0000/*"]', "is no path in"),
        ('targets.h100.gpu = ""', "gpu must not be empty"),
        ('targets.h100.stack = "cu13"', "unknown stack 'cu13'; did you mean"),
        ("targets.h100.capability = [9]", "capability must be a list of 2"),
        ('targets.l4 = {gpu = "L4", stack = "cu128"}', "give gpu, capability and shared_bytes together"),
        ('targets."../x".stack = "cpu"', "name the target with letters"),
        ('known_failures = [{test = "a", link = "b"}]', "lacks the key 'expires'"),
        ('known_failures = [{test = "a", link = "b", expires = "soon"}]', "must be a date"),
        ('known_failures = [{test = "", link = "b", expires = 2030-01-01}]', "must not be empty"),
        ('known_failures = [{test = "a", link = "b", expires = 2030-01-01, target = "h10"}]', "mean 'h100'"),
    ],
)
def test_a_bad_setting_gets_one_line(sandbox, refusal, settings, complaint):
    sandbox.configure(settings)
    assert complaint in refusal("run", "cpu")
    assert not (sandbox.root / "results").exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("rn cpu", "did you mean 'run'?"),
        ("run", "required: TARGET"),
        ("run h1000", "did you mean 'h100'?"),
        ("run cpu --worker 2", "did you mean '--workers'?"),
        ("run cpu -k fast", "arguments for pytest go after --"),
        ("run cpu no/such.py", "no/such.py does not exist"),
        ("run cpu --script .", "is not a file"),
        ("run cpu --shard 1", "add --shards N"),
        ("run cpu --shards 2 --shard 3", "no shard 3 of 2"),
        ("run cpu --shards 2 --shard 0", "'0' is not a whole number from 1"),
        ("run cpu --timeout nan", "not a number of seconds"),
        ("run cpu --sanitize memcheck", "needs a GPU target"),
        ("run h100 --sanitize bounds", "needs Triton's interpreter"),
        ("run cpu --out pyproject.toml", "give --out a folder"),
        ("run cpu --durations pyproject.toml", "give --durations the matrix.json"),
        ("run cpu test_a.py::test_typo", "not found"),
        ("run cpu --durations nan.json", "seconds must be a finite number"),
        ("run cpu --out test_a.py/out", "test_a.py is a file"),
        ("run cpu loop", "loop"),
        ("run cpu --out loop", "loop"),
        ("matrix . --out loop", "loop"),
        ("run cpu -- --help", "--help cannot be part of a run"),
        ("run cpu -- --version", "--version cannot be part of a run"),
        ("run cpu -- --pdb", "--pdb cannot be part of a run"),
        ("compile cpu", "needs a GPU target"),
        ("compile b200", "nothing to compile"),
        ("matrix pyproject.toml", "name a run folder"),
        ("matrix . --expect b2000", "did you mean 'b200'?"),
    ],
)
def test_a_bad_argument_gets_one_line(sandbox, refusal, words, complaint):
    sandbox.write({"test_a.py": "def test_a(): pass"})
    sandbox.write({"nan.json": '{"format": 1, "tests": {"a": {"cpu": {"state": "passed", "seconds": NaN}}}}'})
    (sandbox.root / "loop").symlink_to("loop")
    assert complaint in refusal(*words.split())


@pytest.mark.parametrize("mark", ["pytest.ini", "tox.ini", "setup.cfg", ".git"])
def test_a_project_without_pyproject_has_one_root_from_any_folder(tmp_path, mark):
    (tmp_path / mark).touch()
    (tmp_path / "tests").mkdir()
    assert load_project(tmp_path / "tests").root == tmp_path
