"""`--sanitize bounds` finds faults, and fails the tests that have them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.support.sandbox import REPOSITORY, Sandbox

pytest.importorskip("triton")


def test_the_cases():
    """The check cannot be taken out of a process again."""
    cases = Path(__file__).with_name("bounds_cases.py")
    command = [sys.executable, "-m", "pytest", "--kernlane-bounds", "-p", "no:cacheprovider", cases]
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


SUITE = {
    "peek.py": """
        import torch, triton, triton.language as tl

        @triton.jit
        def kernel(x, at):
            tl.load(x + at)

        def peek(at):
            kernel[(1,)](torch.ones(4), at)
    """,
    "test_a.py": """
        import contextlib, pytest
        from peek import peek

        def test_over(): peek(4)
        def test_inside(): peek(3)
        def test_caught():
            with contextlib.suppress(Exception):
                peek(5)
        @pytest.mark.xfail
        def test_expected(): peek(6)
        def test_skipped():
            try:
                peek(7)
            finally:
                pytest.skip()
    """,
    "script.py": """
        import contextlib
        from peek import peek

        with contextlib.suppress(Exception):
            peek(8)
    """,
}


def test_a_finding_fails_its_test_whatever_becomes_of_the_error(tmp_path):
    sandbox = Sandbox(tmp_path).write(SUITE)
    outcome = sandbox.run("--sanitize", "bounds", "test_a.py", "--script", "script.py")
    assert (outcome.code, list(outcome.matrix["columns"])) == (1, ["cpu-bounds"])
    assert {test for test, state in outcome.states.items() if state != "failed"} == {"test_a.py::test_inside"}
    headline = "bounds: out of bounds in kernel at peek.py:5: program (0, 0, 0) loads x[{}]"
    for at, test in enumerate(["over", "caught", "expected", "skipped"], 4):
        assert outcome.cells[f"test_a.py::test_{test}"]["message"].startswith(headline.format(at))
    assert headline.format(8) in outcome.log("script.py")


def test_without_the_interpreter_nothing_passes_for_checked(tmp_path):
    sandbox = Sandbox(tmp_path).write({"test_a.py": "def test_a(): pass"})
    sandbox.env = {"TRITON_INTERPRET": None}
    process = sandbox.python("-m", "pytest", "-p", "kernlane.testing.plugin", "--kernlane-bounds")
    assert "set TRITON_INTERPRET=1" in process.communicate()[0]
    assert process.returncode == 1
