"""`compile --against`, with Triton's real compiler."""

import pytest

from kernlane.model.machine_code import code_changes
from kernlane.model.results import CompiledKernel
from pipeline.measure.spilling import AFTER, BEFORE
from pipeline.support.sandbox import Sandbox


@pytest.fixture(scope="module")
def project(new_sandbox):
    pytest.importorskip("triton")
    sandbox = Sandbox(new_sandbox().root / "project").configure('compile = ["cases.py"]')
    sandbox.commit({"cases.py": BEFORE})
    return sandbox


def compile_into(sandbox, out, *words):
    return sandbox.kernlane("compile", "h100", "--workers", 1, *words, out=f"../{out}")


def test_the_kernels_that_changed_are_listed_beside_an_earlier_run(project):
    assert compile_into(project, "run").code == 0
    project.write({"cases.py": AFTER})
    outcome = compile_into(project, "run", "--against", "../run")
    (comparison,) = outcome.matrix["machine_code"]
    held, scaled = sorted(comparison["changes"], key=lambda change: change["kernel"])
    assert (outcome.code, held["kernel"], scaled["kernel"]) == (0, "held", "scaled")
    assert held["before"]["spilled_bytes"] == 0 < (spilled := held["after"]["spilled_bytes"])
    assert scaled["before"]["registers"] == scaled["after"]["registers"], "only an instruction differs"
    for name in ("matrix.md", "matrix.html"):
        assert f"0 → {spilled:,}" in (outcome.out / name).read_text()


@pytest.mark.parametrize(("against", "message"), [("nope", "and no run folder"), (".", "holds no kernels")])
def test_a_base_that_is_not_there_is_refused(sandbox, refusal, against, message):
    sandbox.configure('compile = ["cases.py"]').commit({"cases.py": ""})
    assert message in refusal("compile", "h100", "--against", against)


def kernel(setting, spilled, code, name="k"):
    return CompiledKernel(name, setting, 0, 32, spilled, code)


@pytest.mark.parametrize(
    ("before", "after", "growth"),
    [
        ({"a": [kernel("x", 8, "1")]}, {"renamed": [kernel("x", 8, "1")]}, []),
        ({"a": [kernel("x", 8, "1")]}, {"a": [kernel("x", 8, "2")]}, [0]),
        ({"a": [kernel("x", 8, "1")]}, {"a": [kernel("y", 8, "2")]}, [0]),
        ({"a": [kernel("x", 8, "1")]}, {"a": [kernel("x", 8, "2", "new")]}, [8, -8]),
        ({"a": [kernel("x", 8, "")]}, {"a": [kernel("x", 8, "1")]}, []),
        ({"a": [kernel("x", 8, "")]}, {"a": [kernel("x", 12, "1")]}, [4]),
        # A setting that always spilled must not excuse one that has begun to.
        (
            {"a": [kernel("x", 64, "1"), kernel("y", 0, "2")]},
            {"a": [kernel("x", 64, "1"), kernel("z", 8, "3")]},
            [8],
        ),
        ({"a": [kernel("x", 8, "1")], "b": [kernel("x", 0, "2")]}, {"b": [kernel("x", 8, "1")]}, [8]),
    ],
)
def test_what_a_kernel_is_held_against(before, after, growth):
    assert [change.growth()[0] for change in code_changes(before, after)] == growth
