"""A build of a torch extension that is killed holds up no later one."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from kernlane.testing.build_locks import _Baton

SUITE = """
    import os, signal
    from torch.utils import cpp_extension

    def build(folder, compile):
        cpp_extension._write_ninja_file_and_build_library = compile
        cpp_extension._import_module_from_library = lambda *_: "built"
        cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
        return cpp_extension.load("op", [__file__], build_directory=folder)

    def test_killed(): build("build", lambda **_: os.kill(os.getpid(), signal.SIGKILL))
    def test_next():
        assert os.path.exists("build/lock")
        assert build("build", lambda **_: open("compiled", "w").write("yes")) == "built"
"""


def test_a_dead_workers_lock_is_taken_over(sandbox):
    outcome = sandbox.write({"test_a.py": SUITE, "build/keep": ""}).run("--timeout", 60)
    assert outcome.states == {"test_a.py::test_killed": "crashed", "test_a.py::test_next": "passed"}
    assert sandbox.lines("compiled") == ["yes"]
    assert not (sandbox.root / "build" / "lock").exists()


@pytest.fixture
def new_baton(tmp_path):
    from torch.utils.file_baton import FileBaton

    return lambda: _Baton(tmp_path / "lock", FileBaton(tmp_path / "lock"))


def test_another_programs_lock_is_respected(tmp_path, new_baton):
    (tmp_path / "lock").touch()
    assert not new_baton().try_acquire()
    assert (tmp_path / "lock").exists()


def test_a_living_builders_lock_is_waited_for(new_baton):
    first, second = new_baton(), new_baton()
    assert first.try_acquire()
    with ThreadPoolExecutor() as pool:
        acquired = pool.submit(second.try_acquire)
        waited = not wait([acquired], timeout=0.2).done
        first.release()
        assert (waited, acquired.result()) == (True, True)
    second.release()
