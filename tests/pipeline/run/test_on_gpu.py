"""The faults that only a real card can show. Each test runs the pipeline on the card that is here."""

import shutil

import pytest

from kernlane.config.targets import load_table
from kernlane.preflight.hardware_checks import is_card_of
from kernlane.preflight.nvml import read_machine

pytestmark = pytest.mark.requires(gpu=True)

KERNELS = """
    import torch, triton, triton.language as tl

    @triton.jit
    def copy(source_ptr, target_ptr, source_shift, target_shift, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(target_ptr + target_shift + at, tl.load(source_ptr + source_shift + at))

    def launch(source_shift=0, target_shift=0):
        source, target = torch.ones(128, device="cuda"), torch.zeros(128, device="cuda")
        copy[(1,)](source, target, source_shift, target_shift, BLOCK=128)
        return target
"""


@pytest.fixture
def card():
    return read_machine(with_gpus=True).gpus[0]


@pytest.fixture
def target(card):
    return next(row.name for row in load_table().targets.values() if is_card_of(row, card))


@pytest.fixture
def run_here(sandbox, target):
    def run(tests, *words, workers=1):
        sandbox.write({"planted.py": KERNELS, "test_planted.py": tests})
        outcome = sandbox.run("--shards", 1, *words, target=target, workers=workers)
        for log in sorted(outcome.out.rglob("*.log")):
            print(f"--- {log.relative_to(outcome.out)}\n{log.read_text()[-3000:]}")
        return {test.removeprefix("test_planted.py::"): cell for test, cell in outcome.cells.items()}

    return run


def states(cells):
    return {test: cell["state"] for test, cell in cells.items()}


def test_a_card_given_by_its_uuid_reaches_the_tests_as_a_number(run_here, sandbox, card):
    sandbox.env["CUDA_VISIBLE_DEVICES"] = card.uuid
    cells = run_here(f"""
        import os, torch

        def test_card():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "{card.index}"
            assert f"GPU-{{torch.cuda.get_device_properties(0).uuid}}" == "{card.uuid}"
    """)
    assert states(cells) == {"test_card": "passed"}


def test_without_torch_only_a_stack_that_has_none_is_green(sandbox, target, card):
    sandbox.write({"site/sitecustomize.py": "import sys\nsys.modules['torch'] = None"})
    sandbox.write({"test_a.py": "def test_a(): pass"})
    sandbox.env["PYTHONPATH"] = str(sandbox.root / "site")
    outcome = sandbox.run(target=target)
    assert (outcome.code, "cannot import torch" in outcome.problems) == (3, True)
    outcome = sandbox.configure(f'targets.{target}.stack = "jax"\nstacks.jax = {{}}').run(target=target)
    assert (outcome.code, outcome.matrix["columns"][target]["shards"][0]["gpus"]) == (0, [card.name])


def test_a_card_that_cuda_cannot_use_stops_the_run(sandbox, target):
    hide = "import os, sys\nif 'kernlane' not in sys.orig_argv: os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    sandbox.write({"site/sitecustomize.py": hide, "test_a.py": "def test_a(): pass"})
    sandbox.env["PYTHONPATH"] = str(sandbox.root / "site")
    outcome = sandbox.run(target=target)
    assert (outcome.code, "sees 0 of the driver's" in outcome.problems) == (3, True)


def test_a_write_out_of_bounds_crashes_one_test_and_the_rest_go_on(run_here):
    cells = run_here("""
        from planted import launch

        def test_before(): assert launch().sum() == 128
        def test_wild_write(): launch(target_shift=2**40)
        def test_after(): assert launch().sum() == 128
    """)
    assert states(cells) == {"test_before": "passed", "test_wild_write": "crashed", "test_after": "passed"}
    assert "illegal memory access" in cells["test_wild_write"]["message"]


def test_out_of_memory_is_run_again_alone(run_here):
    """A cap on the first process stands in for greedy neighbours, and spares others on the card."""
    cells = run_here("""
        import os, pytest, torch

        def test_crowded_out():
            if not os.path.exists("tried"):
                open("tried", "w")
                torch.cuda.set_per_process_memory_fraction(0.001)
            torch.empty(2**30, dtype=torch.uint8, device="cuda")

        def test_too_large():
            try:
                torch.empty(2**42, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                pytest.skip("never mind")
    """)
    assert states(cells) == {"test_crowded_out": "passed", "test_too_large": "failed"}
    assert "run again alone" in cells["test_crowded_out"]["message"]


def test_peak_memory_is_recorded_and_fresh_buffers_are_nan_outside_graphs(run_here, sandbox):
    sandbox.configure("nan_fill = true")
    cells = run_here("""
        import torch

        def test_large(): torch.empty(2**28, device="cuda")
        def test_small(): assert torch.empty(8, device="cuda").isnan().all()
        def test_graph():
            graph, x = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
            with torch.cuda.graph(graph):
                untouched, y = torch.empty_like(x), x + 1
            untouched.zero_()
            graph.replay()
            assert y.sum() == 16 and untouched.sum() == 0
    """)
    assert set(states(cells).values()) == {"passed"}
    assert cells["test_small"]["peak_gpu_bytes"] < 2**20 < 2**30 <= cells["test_large"]["peak_gpu_bytes"]


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_catches_a_small_over_read(run_here):
    tests = """
        from planted import launch

        def test_before(): assert launch().sum() == 128
        def test_over_read(): launch(source_shift=2)
        def test_after(): assert launch().sum() == 128
    """
    cells = run_here(tests, "--sanitize", "memcheck")
    assert [test for test, state in states(cells).items() if state != "passed"] == ["test_over_read"]
    assert "Invalid __global__ read" in cells["test_over_read"]["message"]
    assert len(cells) == 3
