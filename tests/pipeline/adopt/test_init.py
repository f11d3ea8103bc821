"""`kernlane init`. `test_project.py` runs what it writes, from real installs."""

import codecs
import json
import os
import tomllib

import pytest

from kernlane.cli import main
from kernlane.config.settings import load_project
from kernlane.schedulers.github.jobs import list_jobs
from pipeline.support.actions import GitHub
from pipeline.support.sandbox import REPOSITORY

ORIGIN = "git+https://example.com/kernlane@0123abc"
WORKFLOWS = [
    f".github/workflows/{file.name}" for file in sorted(REPOSITORY.glob(".github/workflows/kernlane*"))
]


@pytest.fixture
def project(sandbox, monkeypatch):
    (sandbox.root / "pyproject.toml").unlink()
    monkeypatch.chdir(sandbox.root)
    return sandbox


@pytest.fixture
def init(project, capsys):
    def call(*words, origin=ORIGIN):
        assert main(["init", *words, *(["--origin", origin] if origin else [])]) == 0
        return capsys.readouterr().out.splitlines()

    return call


@pytest.fixture
def installed_from(tmp_path_factory, monkeypatch):
    """Put an installer's record of kernlane ahead of any real one."""

    def record(direct_url):
        info = tmp_path_factory.mktemp("site") / "kernlane-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: kernlane\nVersion: 1\n")
        if direct_url:
            (info / "direct_url.json").write_text(json.dumps(direct_url))
        monkeypatch.syspath_prepend(info.parent)

    return record


def contents(project):
    return {str(f.relative_to(project.root)): f.read_bytes() for f in project.root.rglob("*") if f.is_file()}


def test_it_writes_this_repositorys_own_workflows_and_a_second_run_changes_nothing(project, init):
    said, written = init("H100,b200", "h100"), contents(project)
    assert len(WORKFLOWS) == 5
    for name in [*WORKFLOWS, "noxw"]:
        assert written[name] == (REPOSITORY / name).read_bytes()
    assert os.access(project.root / "noxw", os.X_OK)
    assert f'KERNLANE = "{ORIGIN}"' in project.lines("noxfile.py")
    assert list(load_project(project.root).settings.fleet) == ["h100", "b200"]
    assert said[-1].endswith("give the environment `gpu` reviewers")
    assert sorted(line for line in said if not line.startswith("to do")) == [
        "added [tool.kernlane] to pyproject.toml",
        *(f"wrote {name}" for name in sorted(written) if name != "pyproject.toml"),
    ]

    assert all(line.startswith("kept ") for line in init("h100", origin=None))
    assert contents(project) == written


def test_files_that_exist_are_kept_and_named(project, init):
    theirs = ["noxw", WORKFLOWS[0], ".gitignore", "requirements-kernlane.txt"]
    project.write(dict.fromkeys(theirs, "results\n"))
    (project.root / WORKFLOWS[1]).symlink_to("nowhere")
    before, said = contents(project), init("h100")
    assert contents(project).items() >= before.items()
    assert not (project.root / WORKFLOWS[1]).exists()
    assert {f"kept {name}" for name in [*theirs, WORKFLOWS[1]]} <= set(said)
    assert said[-1] == "to do: add /.nox/ /.noxw/ to .gitignore"


def test_beside_another_noxfile_ours_gets_its_own_name(project, init):
    project.write({"noxfile.py": "import nox\n"})
    assert {"kept noxfile.py", "wrote noxfile_kernlane.py"} <= set(init("h100"))
    assert project.lines("noxfile.py") == ["import nox"]
    assert 'ROOT / "noxfile_kernlane.py"' in (project.root / "noxw").read_text()


@pytest.mark.parametrize(
    "old",
    [
        b"",
        b'[project]\nname = "a"  # no line end',
        codecs.BOM_UTF8 + b"[tool.ruff]\r\nline-length = 1\r\n",
        "[tool]\r\nx.y = 'é'\r\n".encode(),
        b"project = 3\n",
    ],
)
def test_pyproject_keeps_every_byte_and_gains_the_settings(project, init, old):
    (project.root / "pyproject.toml").write_bytes(old)
    init("h100")
    new = contents(project)["pyproject.toml"]
    assert new.startswith(old)
    assert new.count(b"\r") == (new.count(b"\n") if b"\r" in old else 0)
    assert list(load_project(project.root).settings.fleet) == ["h100"]


def test_settings_that_exist_are_left_alone(project, init):
    project.write({"pyproject.toml": "[tool.kernlane.fleet.H100]\n"})
    assert "to do: add [tool.kernlane.fleet.b200] to pyproject.toml" in init("h100", "b200")
    assert project.lines("pyproject.toml") == ["[tool.kernlane.fleet.H100]"]


def test_without_a_card_it_asks_for_one(init):
    assert "to do: name the runners' cards" in "".join(init())


def test_it_names_what_it_cannot_do_itself(project, init):
    project.commit({"setup.py": "", "noxfile.py": "", "noxw": "", ".gitignore": "*.txt"})
    said = "".join(init("h100"))
    for advice in (
        "lists all that the tests",
        "--no-build-isolation",
        "make yours run",
        "ignores requirements",
    ):
        assert advice in said


def test_a_repository_inside_another_project_is_its_own(project, init, monkeypatch):
    project.write({"pyproject.toml": "", "inner/.git": "", "inner/tests/test_a.py": ""})
    monkeypatch.chdir(project.root / "inner" / "tests")
    assert init("h100")[0] == f"the project is {project.root / 'inner'}"
    assert project.lines("pyproject.toml") == []


def test_the_tests_dependencies_are_listed_without_the_stacks_or_the_projects_own(project, init):
    pyproject = """
        [project]
        name = "My_Ops"
        dependencies = ["Torch>=2", "triton; os_name == 'posix'", "torchvision", "einops>=0.7"]
        optional-dependencies = {test = ["pytest_xdist", "my-ops[extra]", "einops>=0.7"], docs = ["sphinx"]}
        [dependency-groups]
        tests = [{include-group = "other"}, "scipy"]
    """
    project.write({"pyproject.toml": pyproject})
    init("h100")
    listed = project.lines(load_project(project.root).settings.requirements)
    assert [line for line in listed if not line.startswith("#")] == ["torchvision", "einops>=0.7", "scipy"]


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"src/ops/__init__.py": ""}, ["-o", "pythonpath=src"]),
        ({"python/ops/__init__.py": "", "src/ops.cu": ""}, ["-o", "pythonpath=python"]),
        ({"src/ops/__init__.py": "", "tox.ini": "[pytest]\npythonpath = src helpers"}, None),
        ({"src/__init__.py": ""}, None),
        ({"ops/__init__.py": ""}, None),
    ],
)
def test_a_source_folder_is_put_on_the_path_unless_pytest_has_one(project, init, files, arguments):
    project.write(files)
    init("h100")
    settings = tomllib.loads((project.root / "pyproject.toml").read_text())["tool"]["kernlane"]
    assert settings.get("pytest_args") == arguments


PIP = "pip install --no-build-isolation --no-deps -e ."
SETUP = "setup(ext_modules=[Extension('ops', sources)])"
SKIP = 'pytest.mark.skipif(\n    not torch.cuda.is_available(), reason="")'
DRIVER = "device = triton.runtime.driver.active.get_active_torch_device()"


@pytest.mark.parametrize(
    ("files", "build", "needs_gpu"),
    [
        ({"setup.py": SETUP, "csrc/a.cpp": "", "third_party/b.cu": ""}, PIP, False),
        ({"setup.py": SETUP, "csrc/a.cu": ""}, PIP, True),
        ({"setup.py": f"if torch.cuda.is_available(): {SETUP}", "a.cu": ""}, PIP, False),
        ({"pyproject.toml": "[build-system]\nbuild-backend = 'scikit_build_core.build'"}, PIP, False),
        ({"Makefile": "ops.so: ops.cpp", "ops.cpp": ""}, "make", False),
        (
            {"Makefile": "test:\n\tpytest", "examples/a.cu": "", "setup.py": "setup()  # ext_modules"},
            None,
            False,
        ),
        ({"tests/test_a.py": "def test(): torch.ones(1, device='cuda:0')"}, None, True),
        ({"a_test.py": "def test(): x.cuda()"}, None, True),
        (
            {"test_a.py": "device = 'cuda' if torch.cuda.is_available() else 'cpu'\ndef test(): ..."},
            None,
            False,
        ),
        ({"test_a.py": f"pytestmark = {SKIP}\ndef test_a(): ...\ndef test_b(): ..."}, None, True),
        ({"test_a.py": f"@{SKIP}\ndef test_a(): x.cuda()"}, None, True),
        ({"test_a.py": f"@{SKIP}\ndef test_a(): x.cuda()\ndef test_b(): ..."}, None, False),
        ({"test_a.py": DRIVER}, None, True),
        ({"src/ops/utils.py": DRIVER, "test_a.py": "from ops.utils import (\n    device,\n)"}, None, True),
        (
            {"ops/utils.py": DRIVER, "test_a.py": "from ops import add\nfrom helpers import device"},
            None,
            False,
        ),
        (
            {
                "ops.py": f"{DRIVER} if torch.cuda.is_available() else 'cpu'",
                "test_a.py": "from ops import device",
            },
            None,
            False,
        ),
        ({"test_a.py": "def test(): ...", "env/pyvenv.cfg": "", "env/test_b.py": "x.cuda()"}, None, False),
    ],
)
def test_it_proposes_a_build_and_no_cpu_job_that_cannot_pass(project, init, files, build, needs_gpu):
    project.write(files)
    said, adopted = "".join(init("h100")), load_project(project.root)
    assert (adopted.settings.build, "check the build" in said) == (build, bool(build))
    assert [job.column for job in list_jobs(adopted, ["all"])] == ["cpu", "h100"][needs_gpu:]
    assert f'nox.options.sessions = ["{"gpu-h100" if needs_gpu else "cpu"}"]' in project.lines("noxfile.py")


def test_a_build_gets_its_tools_and_no_source_folder_on_the_path(project, init):
    system = "[build-system]\nrequires = ['scikit-build-core>=0.10', 'torch']\n"
    system += "build-backend = 'scikit_build_core.build'"
    project.write({"pyproject.toml": system, "src/ops/__init__.py": ""})
    init("h100")
    assert project.lines("requirements-kernlane.txt")[2:] == ["scikit-build-core>=0.10"]
    assert load_project(project.root).settings.pytest_args == ()


def test_a_suite_that_needs_a_card_waits_for_one_and_for_the_label(project, init, tmp_path_factory):
    project.write({"test_a.py": "x.cuda()"})
    assert "no job can pass without a card" in "".join(init())
    assert not (project.root / ".github").exists()
    project.configure("needs_gpu = true\nfleet.h100 = {}")
    init(origin=None)
    github = GitHub(project, tmp_path_factory.mktemp("github"))
    for labels, attempts in ([], 0), ([{"name": "gpu"}], 1):
        event = {"only": [], "pull_request": {"labels": labels}}
        assert github.trigger("kernlane-pull-request.yml", "pull_request", **event).attempt == attempts


def test_existing_settings_get_advice_and_older_workflows_no_caller_that_they_would_refuse(project, init):
    project.configure("").write(
        {"setup.py": SETUP, "a.cu": "", ".github/workflows/kernlane.yml": "on: workflow_call"}
    )
    said = "".join(init())
    for advice in (f'consider build = "{PIP}"', "consider needs_gpu = true", "for the newer workflows"):
        assert advice in said
    assert [file.name for file in project.root.glob(".github/workflows/*")] == ["kernlane.yml"]


def test_workflows_are_not_written_where_github_would_not_read_them(project, init, monkeypatch):
    project.commit({"ops/pyproject.toml": ""})
    monkeypatch.chdir(project.root / "ops")
    assert "to do: the workflows need the project at the repository's top, not in ops/" in init("h100")
    assert not list(project.root.rglob(".github"))


GIT = {"vcs_info": {"vcs": "git", "commit_id": "c0ffee", "requested_revision": "main"}}


@pytest.mark.parametrize(
    ("record", "origin"),
    [
        ({"url": "https://me:secret@example.com:8/k.git"} | GIT, "git+https://example.com:8/k.git@c0ffee"),
        ({"url": "https://secret@example.com/k"} | GIT, "git+https://example.com/k@c0ffee"),
        (
            {"url": "ssh://git:secret@example.com/k", "subdirectory": "ci"} | GIT,
            "git+ssh://git@example.com/k@c0ffee#subdirectory=ci",
        ),
        (
            {"url": "https://example.com/k.whl?token=secret", "archive_info": {"hashes": {"sha256": "ab"}}},
            "https://example.com/k.whl#sha256=ab",
        ),
        ({"url": "file:///home/me/kernlane", "dir_info": {}}, "file:///home/me/kernlane"),
    ],
)
def test_the_origin_is_the_installers_without_credentials(project, init, installed_from, record, origin):
    installed_from(record)
    said = init("h100", origin=None)
    assert f'KERNLANE = "{origin}"' in project.lines("noxfile.py")
    assert ("to do: runners cannot fetch" in "".join(said)) == origin.startswith("file")


def test_a_wheel_that_the_project_holds_is_named_from_its_root(project, init):
    project.write({'my "wheels"/k.whl': ""})
    assert "cannot fetch" not in "".join(init("h100", origin='my "wheels"/k.whl'))
    assert r'KERNLANE = "./my \"wheels\"/k.whl"' in project.lines("noxfile.py")


@pytest.mark.parametrize(
    ("files", "words", "complaint"),
    [
        ({}, ["h100"], "does not know where it was installed from; pass --origin"),
        ({}, ["--origin", "kernlane"], "write --origin as"),
        ({}, ["--origin", "https://[secret/k.whl"], "write --origin as"),
        ({}, ["--origin", "git+https://me:secret@example.com/k"], "leave out its login"),
        ({}, ["--origin", "absent.whl"], "does not exist"),
        ({}, ["h10", "--origin", ORIGIN], "did you mean 'h100'?"),
        ({}, ["cpu", "--origin", ORIGIN], "cpu is no card"),
        ({"pyproject.toml": "[project"}, ["--origin", ORIGIN], "is not valid TOML"),
        ({"pyproject.toml": "tool = {ruff = {}}"}, ["--origin", ORIGIN], "cannot gain a table"),
        ({".github": ""}, ["--origin", ORIGIN], "needs a folder"),
    ],
)
def test_a_refusal_writes_nothing(project, refusal, installed_from, files, words, complaint):
    installed_from(None)
    before = contents(project.write(files))
    line = refusal("init", *words)
    assert complaint in line
    assert "secret" not in line
    assert contents(project) == before
