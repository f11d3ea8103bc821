"""`kernlane init`. `test_project.py` runs what it writes, from real installs."""

import codecs
import json
import os
import tomllib

import pytest

from kernlane.cli import main
from kernlane.config.settings import load_project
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
    assert len(WORKFLOWS) == 4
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
