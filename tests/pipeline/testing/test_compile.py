"""`kernlane compile`, with the real Triton compiler and no GPU."""

import pytest

CASES = """
    import torch, triton, triton.language as tl

    @triton.jit
    def product(a_ptr, b_ptr, c_ptr, steps, DEPTH: tl.constexpr):
        rows, inner = tl.arange(0, 64), tl.arange(0, DEPTH)
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            a = tl.load(a_ptr + rows[:, None] * 4096 + step * DEPTH + inner[None, :])
            b = tl.load(b_ptr + (step * DEPTH + inner[:, None]) * 64 + rows[None, :])
            total += tl.dot(a, b)
        tl.store(c_ptr + rows[:, None] * 64 + rows[None, :], total)

    tuned = triton.autotune([triton.Config({"DEPTH": 16}), triton.Config({"DEPTH": 32})], key=[])(product)
    half, full = torch.empty(16, dtype=torch.float16), torch.empty(16)

    def test_autotuned(): tuned[(1,)](half, half, full, 8)
    def test_deep_pipeline(): product[(1,)](half, half, full, 8, DEPTH=128, num_stages=5)
    def test_does_not_compile(): product[(1,)](half, half, full, 8, DEPTH=3)
    def test_starved(): product[(1,)](half, half, full, 8, DEPTH=16, num_warps=1, maxnreg=32)
    def test_launches_nothing(): pass
"""


@pytest.fixture(scope="module")
def compiled(new_sandbox):
    sandbox = new_sandbox().write({"cases.py": CASES}).configure('compile = ["cases.py"]')
    return sandbox, sandbox.kernlane("compile", "RTX4090", "h100", "--workers", 1)


def cell(outcome, case, target):
    return outcome.matrix["tests"][f"cases.py::{case}"][f"compile-{target}"]


def test_shared_memory_is_checked_against_each_target(compiled):
    _, outcome = compiled
    assert outcome.code == 1
    small, large = (cell(outcome, "test_deep_pipeline", target) for target in ("rtx4090", "h100"))
    assert (small["state"], large["state"]) == ("failed", "passed")
    assert "Hardware limit: 101376" in small["message"]
    assert 101_376 < large["kernels"][0]["shared_bytes"] <= 232_448


def test_tensor_memory_is_checked(sandbox):
    cases = """
        import torch, triton, triton.language as tl

        @triton.jit
        def products(x_ptr, steps, WIDTH: tl.constexpr):
            rows, inner, columns = tl.arange(0, 128)[:, None], tl.arange(0, 16), tl.arange(0, WIDTH)[None, :]
            first = tl.zeros((128, WIDTH), tl.float32)
            second, third = first, first
            for step in range(steps):
                a = tl.load(x_ptr + step + rows * 16 + inner[None, :])
                b = tl.load(x_ptr + step + inner[:, None] * WIDTH + columns)
                first, second, third = tl.dot(a, b, first), tl.dot(a + a, b, second), tl.dot(a * a, b, third)
            tl.store(x_ptr + rows * WIDTH + columns, first * second * third)

        half = torch.empty(16, dtype=torch.float16)
        def test_narrow(): products[(1,)](half, 8, WIDTH=16, num_warps=8, num_stages=1)
        def test_wide(): products[(1,)](half, 8, WIDTH=256, num_warps=8, num_stages=1)
    """
    sandbox.write({"cases.py": cases}).configure('compile = ["cases.py"]')
    outcome = sandbox.kernlane("compile", "b200", "--workers", 1)
    assert outcome.states == {"cases.py::test_narrow": "passed", "cases.py::test_wide": "failed"}
    assert "tensor memory for products" in cell(outcome, "test_wide", "b200")["message"]


ASKING = """
    import torch, triton

    ANSWERS = (
        triton.runtime.driver.active.get_current_target().backend,
        torch.cuda.get_device_name(0),
        torch.cuda.get_device_capability(),
        torch.cuda.get_device_properties("cuda").multi_processor_count,
        torch.cuda.is_available() and torch.cuda.device_count(),
        bool(torch.version.hip),
    )
"""
FOR_A_CARD = """
    import os, pytest, torch, triton, triton.language as tl
    from conftest import ANSWERS

    @triton.autotune([triton.Config({"SIZE": size}) for size in (16, 32)], key=["n"], cache_results=True)
    @triton.jit
    def clear(x_ptr, n, SIZE: tl.constexpr): tl.store(x_ptr + tl.arange(0, SIZE), 0.0)

    def test_clear():
        assert ANSWERS == {
            "b200": ("cuda", "NVIDIA B200", (10, 0), 148, 1, False),
            "mi300x": ("hip", "AMD Instinct MI300X", (9, 4), 304, 1, True),
        }[os.environ["KERNLANE_TARGET"]]
        x = torch.ones(32, device="cuda:0") + torch.ones(32).cuda() + torch.ones(32).to("cuda", torch.half)
        assert x.is_cuda and torch.nn.Linear(1, 1).to("cuda").weight.is_cuda
        card = torch.cuda.get_device_properties(0)
        assert (card.max_threads_per_multi_processor, card.regs_per_multiprocessor) == (2048, 65536)
        assert card.shared_memory_per_multiprocessor == (64 if torch.version.hip else 228) * 1024
        with torch.cuda.device(x.device), torch.cuda.nvtx.range("clear"):
            clear[(1,)](x, 32)
        torch.cuda.synchronize()
"""


def test_the_card_is_there_from_the_first_import_and_leaves_no_tuning_behind(checkout):
    sandbox, cache = checkout, checkout.root.parent / "cache"
    sandbox.write({"conftest.py": ASKING, "cases.py": FOR_A_CARD}).configure('compile = ["cases.py"]')
    sandbox.env = {"TRITON_CACHE_DIR": str(cache)}
    outcome = sandbox.kernlane("compile", "b200", "mi300x", "--workers", 1)
    assert outcome.code == 0
    for target in ("b200", "mi300x"):
        kernels = cell(outcome, "test_clear", target)["kernels"]
        assert [0 < kernel["registers"] < 32 for kernel in kernels] == [True, True]
    assert not list(cache.rglob("*.autotune.json"))


def test_a_target_that_is_compiled_only_runs_nothing(refusal):
    assert "mi300x can only be compiled for" in refusal("run", "mi300x")


def test_every_autotuned_setting_is_compiled_and_measured(compiled):
    kernels = cell(compiled[1], "test_autotuned", "rtx4090")["kernels"]
    assert [kernel["setting"].partition(",")[0] for kernel in kernels] == ["DEPTH=16", "DEPTH=32"]
    assert all(16 <= kernel["registers"] <= 255 and kernel["shared_bytes"] > 0 for kernel in kernels)


def test_spills_are_reported(compiled):
    (kernel,) = cell(compiled[1], "test_starved", "rtx4090")["kernels"]
    assert kernel["registers"] <= 32 < kernel["spilled_bytes"]


@pytest.mark.parametrize("case", ["test_does_not_compile", "test_launches_nothing"])
def test_a_case_that_compiles_nothing_fails(compiled, case):
    assert cell(compiled[1], case, "h100")["state"] == "failed"


def test_compiling_is_never_taken_for_running(compiled):
    sandbox, outcome = compiled
    assert outcome.matrix["columns"]["compile-h100"]["kind"] == "compile"
    assert "compiled only" in outcome.stdout
    assert (
        "h100: it was expected"
        in sandbox.kernlane("matrix", "out", "--expect", "h100", out="joined").problems
    )
