"""What a build starts from, when it is used again, and what its failure says."""

import os
import threading

import pytest

from kernlane.build.failure import failure
from kernlane.build.files import source_files
from kernlane.build.store import KEPT_BUILDS, Slot, discard_old_builds
from kernlane.util.stamped_files import start_log
from pipeline.support.sandbox import Sandbox, wait_until


def test_the_copy_has_the_source_and_nothing_that_was_built(project, tmp_path):
    Sandbox(project.root / "vendor").commit({"a.h": ""})
    project.commit({"prebuilt.a": "", "build/rules.mk": "", "gone.py": ""})
    (project.root / "gone.py").unlink()
    project.write(
        dict.fromkeys(["Makefile", "vendor/new.h", "ext.so", "ext.o", "build/x.cpp", "store/a"], "")
    )
    start_log(project.root / "results" / "matrix.md")
    names = source_files(project.root, project.root / "store").names
    assert {name for name in names if not name.endswith((".gitignore", ".toml"))} == {
        "Makefile", "build/rules.mk", "prebuilt.a", "vendor/a.h", "vendor/new.h"
    }  # fmt: skip


def test_no_link_leads_from_the_copy_to_the_checkout(project, tmp_path):
    project.write({"a.h": "inside", "../b.h": "outside"})
    (project.root / "absolute").symlink_to(project.root / "a.h")
    (project.root / "leaving").symlink_to("../b.h")
    source = source_files(project.root, tmp_path / "store")
    copy = source.copy_to(tmp_path / "far" / "copy")
    assert (copy.top / "absolute").resolve() == copy.top / "a.h"
    assert (copy.top / "leaving").read_text() == "outside"
    assert copy.digest() == source.digest()


@pytest.mark.parametrize(
    "change",
    [
        lambda root: (root / "Makefile").write_text("other"),
        lambda root: (root / "Makefile").chmod(0o755),
        lambda root: (root / "Makefile").rename(root / "makefile"),
        lambda root: (root / "vendor" / "a.h").write_text("other"),
        lambda root: (root / "new.cuh").touch(),
    ],
)
def test_any_change_to_the_source_is_another_build(project, tmp_path, change):
    Sandbox(project.root / "vendor").commit({"a.h": ""})
    project.commit({"Makefile": ""})
    before = source_files(project.root, tmp_path / "store").digest()
    change(project.root)
    assert source_files(project.root, tmp_path / "store").digest() != before


def fill(slot, builds, code=0):
    def build():
        builds.append(slot)
        (slot.work / "ext.so").touch()
        slot.log.touch()
        return code

    return slot.filled(build, threading.Event())


@pytest.mark.parametrize(
    ("damage", "count"),
    [
        (lambda slot: (slot.work / "left by a test").touch(), 1),
        (lambda slot: (slot.work / "ext.so").unlink(), 2),
        (lambda slot: os.utime(slot.work / "ext.so", (1, 1)), 2),
        (lambda slot: (slot.folder / "outcome.json").write_text("{"), 2),
    ],
)
def test_a_damaged_build_is_made_again(tmp_path, damage, count):
    slot, builds = Slot(tmp_path), []
    with fill(slot, builds):
        damage(slot)
    with fill(slot, builds):
        assert len(builds) == count


def test_a_failure_is_shared_by_those_who_waited_and_not_by_those_who_come_later(tmp_path, capsys):
    slot, builds, codes = Slot(tmp_path), [], []

    def wait():
        with fill(slot, builds) as outcome:
            codes.append(outcome.code)

    def fail_once_someone_waits():
        waiter.start()
        wait_until(lambda: "waiting for another run" in capsys.readouterr().err)
        return 7

    waiter = threading.Thread(target=wait)
    with slot.filled(fail_once_someone_waits, threading.Event()):
        waiter.join()
    wait()
    assert (codes, len(builds)) == ([7, 0], 1)


def test_old_builds_go_unless_they_are_in_use(tmp_path):
    slots = [Slot(tmp_path / str(number)) for number in range(KEPT_BUILDS + 2)]
    with fill(slots[0], []):
        for slot in slots[1:]:
            with fill(slot, []):
                pass
        for age, slot in enumerate(slots):
            os.utime(slot.folder / "in-use", (age, age))
        discard_old_builds(tmp_path)
    assert [slot for slot in slots if not slot.folder.exists()] == [slots[1]]


@pytest.mark.parametrize(
    "complaint",
    [
        "csrc/a.cpp:3:5: error: 'x' was not declared in this scope",
        "csrc/a.cpp:1:10: fatal error: a.h: No such file or directory",
        'csrc/a.cu(12): error: identifier "x" is undefined',
        "nvcc fatal   : Unsupported gpu architecture 'compute_121'",
        "ptxas error   : Entry function 'k' uses too much shared data",
        "a.cpp:(.text+0x5): undefined reference to `f()'",
        "CMake Error at CMakeLists.txt:3 (find_package):",
        "ModuleNotFoundError: No module named 'pybind11'",
    ],
)
def test_the_cause_is_found_among_what_pip_says(tmp_path, complaint):
    start_log(log := tmp_path / "build.log")
    with log.open("a") as file:
        file.write("  g++ -Werror -c error.cpp\n" * 2000)
        file.write(f"  {complaint.replace('csrc', f'{tmp_path}/csrc')}\n")
        file.write("  error: subprocess-exited-with-error\n" * 2000)
    result = failure(1, log, tmp_path, 60)
    assert result.message == f"the build exited with code 1: {complaint}"
    assert complaint in result.output
