"""The `build` setting, on the host engine and with real compilers."""

import shutil
import signal
import subprocess
import sys
import sysconfig
import venv

import pytest

from pipeline.support import extension
from pipeline.support.extension import SUITE, TEST, returning
from pipeline.support.sandbox import H100, Sandbox, fake_gpus, is_alive, wait_until

PASSING = {"test_a.py": "def test_a(): pass\ndef test_b(): pass"}


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path: path.stat().st_mtime_ns for path in paths}


def test_a_stale_extension_cannot_make_a_broken_commit_green(project):
    project.commit(extension.MAKE | SUITE | returning(1))
    subprocess.run(["make", "--silent"], cwd=project.root, check=True)
    project.commit(returning(2))  # With the old ext.o, which git does not ignore.
    unbuilt = project.run(out="../run")
    assert "git ignores ext.so, so tests may pass on an old build" in unbuilt.stderr

    before = files_in(project.configure('build = "make"').root)
    built = project.run(out="../run")
    assert (built.code, "assert 2 == 1" in built.cells[TEST]["message"]) == (1, True)
    assert files_in(project.root) == before


def test_setuptools_builds_past_an_installed_copy_and_installs_nothing(project, tmp_path, monkeypatch):
    venv.create(tmp_path / "python", symlinks=True)
    packages = next((tmp_path / "python").glob("lib/*/site-packages"))
    installed = {
        "base.pth": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})",
        "ext.py": "def value(): return 'installed'",
        "removed.py": "",
        "ext-1.dist-info/METADATA": "Name: ext\nVersion: 1",
        "ext-1.dist-info/RECORD": "ext.py,,\nremoved.py,,\next-1.dist-info/METADATA,,",
        "neighbour.py": "",
    }
    before = files_in(Sandbox(packages).write(installed).root)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python" / "bin" / "python"))
    project.configure('build = "pip install -e ."').commit(extension.SETUPTOOLS | returning(1))
    project.write({"test_ext.py": """
        import subprocess, pytest, neighbour

        def test_anywhere(tmp_path):
            subprocess.run(["python", "-c", "import ext; assert ext.value() == 1"], cwd=tmp_path, check=True)
        def test_what_the_source_no_longer_has():
            with pytest.raises(ImportError): import removed
    """})  # fmt: skip
    assert list(project.run(out="../run").states.values()) == ["passed"] * 2
    assert files_in(packages) == before
    assert project.git("status", "--porcelain", "--ignored") == "?? test_ext.py"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_scikit_build_core_builds(project):
    project.commit(extension.SCIKIT_BUILD | SUITE | returning(1))
    assert project.run(out="../run").states == {TEST: "passed"}


def test_shards_share_one_build_until_something_in_it_changes(project):
    project.configure('build = "echo $FLAVOUR >>$BUILDS; sleep 1"').commit(PASSING)
    words = ("run", "cpu", "--workers", 1, "--shards", 2, "--shard")
    shards = [project.start(*words, shard) for shard in (1, 2)]
    assert [project.finish(shard).code for shard in shards] == [0, 0]
    project.git("commit", "--allow-empty", "--message", "same files")
    assert "this source was built before" in project.run().stderr
    assert project.lines("../builds.txt") == [""]
    project.run("--env", "FLAVOUR=debug")
    assert project.lines("../builds.txt") == ["", "debug"]


def test_a_compiler_error_is_one_red_item_in_every_shard_and_is_tried_again(project):
    project.configure('build = "make"').commit(extension.MAKE | SUITE | returning("undeclared"))
    outcome = project.run("--shards", 2, "--shard", 2, out="../run")
    assert (outcome.code, outcome.states) == (1, {"(build)": "error"})
    cell = outcome.cells["(build)"]
    assert cell["message"].startswith("the build exited with code 2: ext.cpp:3:")
    assert "PyLong_FromLong(undeclared)" in cell["output"]
    assert "PyLong_FromLong(undeclared)" in outcome.log("(build)")

    project.env["CXX"] = "c++ -Dundeclared=1"
    assert project.run("--resume", out="../run").states == {TEST: "passed"}


def test_a_hung_build_is_killed_and_leaves_nothing_in_the_way(project, tmp_path):
    hang = "echo compiling; test -e $BUILDS || { sleep 600 & echo $! >$BUILDS; wait; }"
    project.configure(f'build = "{hang}"\nbuild_timeout = 10').commit(PASSING)
    hung = project.run(out="../run")
    assert (hung.code, hung.states, hung.cells["(build)"]["output"]) == (
        1,
        {"(build)": "timeout"},
        "compiling",
    )
    assert not is_alive(*project.lines("../builds.txt"))
    assert not list(tmp_path.glob("cache/kernlane/builds/*/work"))
    assert project.configure(f'build = "{hang}"').run(out="../run").code == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_build_that_was_cut_short_is_made_again(project, number):
    command = "test -e $BUILDS || { touch half; echo $$ >$BUILDS; sleep 600; }; test ! -e half"
    run = project.configure(f'build = "{command}"').write(PASSING).start("run", "cpu", out="../run")
    try:
        wait_until(lambda: project.lines("../builds.txt"))
    finally:
        run.send_signal(number)
    assert project.finish(run, "../run").matrix["verdict"] == "incomplete"
    wait_until(lambda: not is_alive(*project.lines("../builds.txt")))
    assert project.run(out="../run").code == 0


def test_every_line_of_the_command_counts_and_its_log_holds_no_secret(project, tmp_path):
    project.env["TOKEN"] = "hunter2-hunter2"
    project.configure('pass_env = ["TOKEN"]\nbuild = """\necho got $TOKEN\nfalse\ntrue\n"""').commit(PASSING)
    outcome = project.run(out="../run")
    assert outcome.cells["(build)"]["message"].startswith("the build exited with code 1: got ")
    assert not [path for path in files_in(tmp_path) if b"hunter2" in path.read_bytes()]


def test_the_build_gets_the_targets_architecture_and_not_the_callers(project):
    project.env |= fake_gpus(H100) | {"TORCH_CUDA_ARCH_LIST": "7.5"}
    project.configure("""
        build = "echo $TORCH_CUDA_ARCH_LIST $CUDAARCHS $PYTORCH_ROCM_ARCH >>$BUILDS; exit 1"
        compile = ["test_a.py"]
    """).commit(PASSING)
    assert project.run(target="h100", out="../run").states == {"(build)": "error"}
    assert project.kernlane("compile", "b200", out="../compiled").states == {"(build)": "error"}
    project.env["TORCH_CUDA_ARCH_LIST"] = None
    project.kernlane("compile", "mi300x", out="../compiled")
    assert project.lines("../builds.txt") == ["9.0 90", "10.0 100", "gfx942"]


def test_paths_into_the_checkout_lead_to_the_build(project):
    project.configure('build = "echo VALUE = 1 | tee src/one.py >lib/two.py"')
    project.commit({"src/one.py": "VALUE = 0", "lib/two.py": "VALUE = 0"})
    project.write({"test_a.py": "import one, two\ndef test_a(): assert one.VALUE == two.VALUE == 1"})
    project.env["PYTHONPATH"] = "src"
    assert project.run("--", "-o", f"pythonpath={project.root}/lib", out="../run").code == 0


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_ccache_spares_the_files_that_did_not_change(project, tmp_path):
    project.configure('build = "make; exit 1"').commit(extension.MAKE | returning(1))
    project.run(out="../run")
    project.write({"notes.py": ""}).run(out="../run")
    words = ["ccache", "--dir", tmp_path / "cache/kernlane/ccache", "--print-stats"]
    counts = dict(line.split() for line in subprocess.check_output(words, text=True).splitlines())
    assert (
        counts["cache_miss"],
        int(counts["direct_cache_hit"]) + int(counts["preprocessed_cache_hit"]),
    ) == ("1", 1)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ('build = " "', "build must be a shell command"),
        ('build = ["make"]', "build"),
        ("build_timeout = 0", "build_timeout must be above 0"),
    ],
)
def test_a_bad_setting_is_refused(sandbox, refusal, setting, complaint):
    sandbox.configure(setting)
    assert complaint in refusal("run", "cpu")
