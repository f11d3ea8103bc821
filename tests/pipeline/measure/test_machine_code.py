"""`compile --against`, with Triton's real compiler."""

import pytest

from kernlane.model.machine_code import code_changes
from kernlane.model.results import CompiledKernel
from pipeline.support.sandbox import Sandbox

CASES = """
import types, triton, triton.language as tl

@triton.jit
def moved(x):
    tl.store(x, tl.load(x) + 1)

@triton.jit
def scaled(x):
    tl.store(x, tl.load(x) * {factor})

@triton.jit
def held(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK), volatile=True)
    tl.store(x + tl.arange(0, BLOCK), values / tl.sum(values))

def test_all():
    x = types.SimpleNamespace(dtype=tl.float32, data_ptr=lambda: 16)
    moved[(1,)](x), scaled[(1,)](x), held[(1,)](x, {block}, num_warps=1, maxnreg=32)
"""
BEFORE, AFTER = CASES.format(factor=3, block=32), "# Every line moves.\n" + CASES.format(factor=5, block=1024)


@pytest.fixture(scope="module")
def project(new_sandbox):
    pytest.importorskip("triton")
    sandbox = Sandbox(new_sandbox().root / "project").configure('compile = ["cases.py"]')
    sandbox.commit({"cases.py": BEFORE})
    return sandbox


def compile_into(sandbox, out, *words):
    return sandbox.kernlane("compile", "h100", "--workers", 1, *words, out=f"../{out}")


def test_the_kernels_that_changed_are_listed_and_new_spills_can_be_red(project):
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

    project.configure('compile = ["cases.py"]\nfail_new_spills = true')
    strict = compile_into(project, "strict", "--against", "HEAD")
    assert strict.matrix["machine_code"][0]["changes"] == comparison["changes"]
    assert strict.code == 1
    assert [(c["trend"], c["subject"]) for c in strict.matrix["changes"]] == [("new spills", "held")]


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
