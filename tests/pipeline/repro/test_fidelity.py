"""A replay gets what the run had: its build, submodules and variables. Where it does not, it says so."""

import shutil
import subprocess

import pytest

from kernlane.model.results import Result, State
from kernlane.repro.likeness import departure
from kernlane.repro.tree import restored
from kernlane.source.snapshot import read_source
from pipeline.support import extension
from pipeline.support.extension import IGNORED, SUITE, TEST, returning
from pipeline.support.sandbox import Sandbox


@pytest.fixture
def project(checkout, tmp_path):
    checkout.env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    checkout.commit({".gitignore": IGNORED} | SUITE)
    return checkout


def test_an_extension_that_no_replay_can_have_is_not_taken_for_the_failure(project):
    good = project.commit(extension.MAKE | returning(1))
    project.commit(returning(2) | {".gitignore": f"{IGNORED}*.o"})
    subprocess.run(["make", "--silent"], cwd=project.root, check=True)
    project.run(out="../run")
    differently = "assert 2 == 1); here, failed (ModuleNotFoundError: No module named 'ext')"

    again = project.command("repro", "../run", TEST)
    assert "differs here: the copy lacks ext.so, which git ignores; set build" in again.stdout
    assert differently in again.stdout
    assert again.stdout.endswith("(in the run: failed, but differently)\n")
    found = project.command("bisect", "../run", TEST, "--good", good)
    assert (found.code, differently in found.stderr, "machine" in found.stderr) == (3, True, False)


def test_bisect_builds_each_commit_with_its_submodule_even_before_the_setting(project):
    vendor = Sandbox(project.root / "vendor")
    vendor.commit({"value.h": "#define VALUE 1"})
    good = project.commit(extension.MAKE | returning("VALUE", '#include "vendor/value.h"'))
    project.configure('build = "make"').commit({})
    vendor.commit({"value.h": "#define VALUE 2"})
    culprit = project.commit({}, "move the submodule")
    project.commit({})
    project.run(out="../run")
    vendor.commit({"value.h": "#define VALUE 1"})
    found = project.command("bisect", "../run", TEST, "--good", good)
    assert found.stdout.endswith(f"first bad commit: {culprit} move the submodule\n")


def test_a_commit_whose_submodule_was_never_fetched_is_not_judged(project):
    Sandbox(project.root / "vendor").commit({})
    project.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    project.git("commit", "--message", "at a commit that is not here")
    project.commit({})
    project.run(out="../run")
    found = project.command("bisect", "../run", TEST, "--good", "HEAD~")
    assert (found.code, "cannot run: `git fetch` in the submodule vendor first" in found.stdout) == (3, True)


def test_a_failed_build_is_replayed_and_bisected(project):
    project.configure('build = "sh compile.sh"').commit({"compile.sh": "true"})
    project.run(out="../good")
    culprit = project.commit({"compile.sh": "echo a.cpp:1:1: error: planted; false"}, "break it")
    project.run(out="../bad")
    project.commit({"compile.sh": "true"})
    again = project.command("repro", "../bad", "(build)")
    assert (again.code, "  | a.cpp:1:1: error: planted" in again.stdout) == (1, True)
    assert again.stdout.endswith("error: (build) (in the run: error)\n")
    found = project.command("bisect", "../bad", "(build)", "--good", "../good")
    assert found.stdout.endswith(f"first bad commit: {culprit} break it\n")


def test_the_runs_variables_and_variant_come_back_and_the_unset_ones_are_named(project):
    project.configure("""
        pass_env = ["MY_*"]
        variants.fast = { env = { MODE = "fast" }, pytest_args = ["-o", "python_functions=check"] }
    """).commit({"test_ext.py": "import os\ndef check(): assert not os.environ['MODE'] + os.environ['SIZE']"})
    project.env |= {"MY_TOKEN": "hunter2-hunter2", "MY_OTHER": "still-set-here"}
    project.run("--variant", "fast", "--env", "SIZE=8", out="../run")
    project.env |= {"MY_TOKEN": None, "MODE": "slow", "SIZE": "9"}
    again = project.command("repro", "../run", "test_ext.py::check")
    assert "differs here: the run was passed these variables, which are unset now: MY_TOKEN\n" in again.stdout
    assert "assert not ('fast' + '8')" in again.stdout
    assert again.stdout.endswith("(in the run: failed)\n")


def test_submodules_come_back_as_they_were_or_are_named(project):
    vendor, inner = Sandbox(project.root / "vendor"), Sandbox(project.root / "vendor" / "inner")
    inner.commit({"a.h": "inner"})
    vendor.commit({"a.h": "recorded", "b.h": "committed"})
    project.commit({})
    vendor.commit({"a.h": "moved"})
    vendor.write({"b.h": "edited", "c.h": "new"})
    source = read_source(project.root)
    vendor.commit({"a.h": "later", "b.h": "later", "c.h": "later"})
    with restored(project.root, source) as tree:
        texts = [(tree.root / "vendor" / name).read_text() for name in ("a.h", "b.h", "c.h", "inner/a.h")]
        assert (texts, tree.lacking_submodules()) == (["moved", "edited", "new", "inner"], [])
        tree.switch(source.commit)
        assert {path.name: path.read_text() for path in tree.root.glob("vendor/*.h")} == {
            "a.h": "recorded",
            "b.h": "committed",
        }
    shutil.rmtree(inner.root)
    with restored(project.root, source) as tree:
        assert tree.lacking_submodules() == ["vendor/inner"]


@pytest.mark.parametrize(
    ("then", "now", "verdict"),
    [
        ("failed assert 2 == 1", "failed assert 2 == 1", "same"),
        ("failed known failure, expired\nassert 2 == 1\n\ntrace", "failed assert 2 == 1\n\nother", "same"),
        ("failed assert <A at 0x7f01> is None", "failed assert <A at 0x7fee> is None", "same"),
        ("error OSError: no '/ci/src/a.bin'", "error OSError: no '/tmp/copy/a.bin'", "same"),
        ("timeout still running after 3 s", "timeout still running after 3 s, and killed", "same"),
        ("passed", "failed assert 2 == 1", "same"),
        ("failed assert 2 == 1", "failed assert 3 == 1", "other values"),
        ("failed assert 2 == 1", "failed AssertionError: assert 'a' == 1", "other values"),
        ("error OSError: no '/ci/a.bin'", "error OSError: no '/ci/b.bin'", "other values"),
        ("failed assert 2 == 1", "failed ImportError: no ext", "other kind"),
        ("failed assert 2 == 1", "crashed the test process was killed by SIGSEGV", "other kind"),
        ("failed assert 2 == 1", "missing (build): the build exited with code 2", "other kind"),
    ],
)
def test_two_failures_are_told_apart(then, now, verdict):
    results = (text.partition(" ") for text in (then, now))
    other = departure(*(Result("test", State(state), message=message) for state, _, message in results))
    assert verdict == ("same" if not other else "other kind" if other.is_other_kind else "other values")
