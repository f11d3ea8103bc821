"""Any change to what is tested makes another revision, and nothing else does."""

import os
import shutil
from dataclasses import replace

import pytest

from kernlane.source.files import project_files
from kernlane.source.snapshot import read_source
from pipeline.support.sandbox import Sandbox

MIB = 2**20


def add_submodule(parent, child, path):
    parent.git("-c", "protocol.file.allow=always", "submodule", "add", child.root.as_uri(), path)
    parent.git("-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive")
    parent.commit({})


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A project in `app/`, with work in progress in nested submodules and everywhere else."""
    folder = tmp_path_factory.mktemp("template")
    deep, lib, top = (Sandbox(folder / name) for name in ("deep", "lib", "top"))
    deep.commit({"deep.py": "0"})
    lib.commit({"lib.py": "0", "VERSION": "0", ".env": "0"})
    add_submodule(lib, deep, "deep")
    top.commit({"app/a.py": "0", "app/.env": "0", "app/SETTING": "0", "app/test_a.py": "def test_a(): pass"})
    add_submodule(top, lib, "app/sub")
    add_submodule(top, deep, "beside")
    top.git("config", "submodule.app/sub.ignore", "all")
    top.git("config", "core.fileMode", "false")
    top.git("update-index", "--assume-unchanged", "app/SETTING")
    Sandbox(top.root / "app/clone").commit({"cloned.py": "0"})
    changed = [".env", "sub/lib.py", "sub/.env", "sub/deep/deep.py", "sub/new.py", "../beside/deep.py"]
    new = ["../new.py", "Makefile", "tool", "pkg/build/__init__.py", "one/x.py", "two/x.py"]
    top.write({f"app/{name}": "1" for name in changed + new} | {"app/pyproject.toml": "[tool.kernlane]"})
    (top.root / "app/tool").chmod(0o755)
    (top.root / "app/chosen").symlink_to("one")
    (top.root / "app/linked").symlink_to("../../deep")
    return folder


@pytest.fixture
def app(template, tmp_path):
    return shutil.copytree(template, tmp_path / "all", symlinks=True) / "top" / "app"


def git_in(folder, *words):
    sandbox = Sandbox(folder.parent / ".scratch")
    sandbox.root = folder
    return sandbox.git(*words)


@pytest.mark.parametrize(
    "name",
    [
        *("sub/lib.py", "sub/VERSION", "sub/.env", "sub/new.py", "sub/newer.py", "sub/deep/deep.py"),
        *("sub/deep/new.cu", "../beside/deep.py", "../beside/new.py", "clone/cloned.py", "../new.py"),
        *(".env", "SETTING", "Makefile", "tool", "pkg/build/__init__.py", "linked/deep.py", ".pytest.ini"),
    ],
)
def test_an_edit_is_another_revision(app, name):
    before = read_source(app)
    (app / name).write_text("2")
    after = read_source(app)
    assert not after.same_as(before)
    assert after.revision != before.revision


def relink(link, target):
    link.unlink()
    link.symlink_to(target)


CHANGES = {
    "a tracked file's mode": lambda app: (app / "a.py").chmod(0o755),
    "a new file's mode": lambda app: (app / "sub/new.py").chmod(0o755),
    "a script's mode": lambda app: (app / "tool").chmod(0o644),
    "a link": lambda app: relink(app / "chosen", "two"),
    "a deletion": lambda app: (app / "sub/deep/deep.py").unlink(),
    "a submodule's commit": lambda app: git_in(app / "sub/deep", "commit", "--allow-empty", "-m", "x"),
    "an emptied submodule": lambda app: git_in(app, "submodule", "deinit", "--force", "sub"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_kind_of_change_is_too(app, change):
    before = read_source(app)
    CHANGES[change](app)
    assert not read_source(app).same_as(before)


@pytest.mark.parametrize("size", [17 * MIB, 257 * MIB])
def test_the_end_of_a_large_file_counts(sandbox, size):
    with (sandbox.root / "golden.bin").open("wb", buffering=0) as file:
        file.truncate(size)
        os.utime(file.name, (0, 0))
        before = read_source(sandbox.root)
        os.pwrite(file.fileno(), b"1", size - 1)
    assert not read_source(sandbox.root).same_as(before)


def test_another_place_and_what_running_leaves_behind_are_no_change(app, template):
    for name in ("sub/run.log", "sub/core", "sub/__pycache__/lib.pyc", "sub/build/made.py", "sub/a.lock"):
        (app / name).parent.mkdir(exist_ok=True)
        (app / name).touch()
    assert read_source(app).revision == read_source(template / "top" / "app").revision


def test_a_copy_without_git_has_its_submodules_files(app):
    before = read_source(app)
    copy = shutil.copytree(app, app.parents[1] / "copy" / "app", True, shutil.ignore_patterns(".git"))
    assert read_source(copy).same_as(before)
    (copy / "sub/deep/deep.py").chmod(0o755)
    assert not read_source(copy).same_as(before)


def test_what_is_needed_to_restore_submodules_is_recorded_without_secrets(app):
    source = read_source(app)
    assert [module.path for module in source.submodules] == ["sub", "sub/deep", "../beside", "clone"]
    assert source.submodules[1].commit == git_in(app / "sub/deep", "rev-parse", "HEAD")
    assert "+++ b/lib.py" in source.submodules[0].diff
    assert ".env" not in source.submodules[0].diff
    assert "sub/.env" in source.unrecorded
    assert "sub/new.py" in [file.path for file in source.new_files]
    assert {"sub/deep/deep.py", "sub/new.py", "clone/cloned.py"} <= set(project_files(app))


def test_a_run_that_stored_fewer_digests_is_compared_by_those_it_has(app):
    source = read_source(app)
    assert replace(source, details=None, edits=None).same_as(source)


def test_resuming_and_merging_refuse_a_second_edit_in_a_submodule(app):
    project = Sandbox(app)
    assert project.run("test_a.py", out="../../first").code == 0
    project.write({"sub/deep/deep.py": "2"})
    assert "another source" in project.run("test_a.py", "--resume", out="../../first").stderr
    assert project.run("test_a.py", out="../../second").code == 0
    assert "different source" in project.kernlane("matrix", "../../first", "../../second").problems
