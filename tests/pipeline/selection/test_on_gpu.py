"""The record on a real card, where a launch can bypass Triton's Python altogether."""

import pytest

from kernlane.config.targets import load_table
from kernlane.preflight.hardware_checks import is_card_of
from kernlane.preflight.nvml import read_machine

pytestmark = pytest.mark.requires(gpu=True)

DEVICE = """
    import triton, triton.language as tl

    SHIFT = tl.constexpr(1)

    @triton.jit
    def shifted(x):
        return x + SHIFT
"""
KERNELS = """
    import triton, triton.language as tl
    from device import shifted

    @triton.jit
    def shift(out):
        tl.store(out, shifted(1.0))

    @triton.jit
    def two(out):
        tl.store(out, 2.0)

    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])(shift)
"""
# A kernel's name is computed, so that only the sight of a launch can tie it to a test.
WAYS = """
    import functools, sys, torch

    COMPILED = {}

    def plain(name, out):
        return getattr(vars(sys)["modules"]["KERNELS".lower()], name.lower())[(1,)](out)

    def compiled(name, out):
        if name in COMPILED:
            COMPILED[name][(1, 1, 1)](out)
        else:
            COMPILED[name] = plain(name, out)

    def graphed(name, out):
        graph, result = capture(name)
        graph.replay()
        out.copy_(result)

    @functools.cache
    def capture(name):
        graph, result = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph):
            plain(name, result)
        return graph, result
"""
TESTS = """
    import pytest, torch
    import kernels
    from ways import compiled, graphed, plain

    def check(launch, name):
        launch(name, out := torch.zeros(1, device="cuda"))
        assert out.item() == 2

    twice = pytest.mark.parametrize("time", ["first", "again"])

    @twice
    def test_plain(time): check(plain, "SHIFT")
    @twice
    def test_tuned(time): check(plain, "TUNED")
    @twice
    def test_compiled(time): check(compiled, "SHIFT")
    @twice
    def test_graphed(time): check(graphed, "SHIFT")

    def test_two():
        kernels.two[(1,)](out := torch.zeros(1, device="cuda"))
        assert out.item() == 2
"""


def test_neither_a_warm_cache_nor_a_replay_hides_a_launch(sandbox):
    card = read_machine(with_gpus=True).gpus[0]
    target = next(row.name for row in load_table().targets.values() if is_card_of(row, card))
    sandbox.commit({"device.py": DEVICE, "kernels.py": KERNELS, "ways.py": WAYS, "test_a.py": TESTS})
    for out in ("cold", "warm"):
        assert sandbox.run("--shards", 1, target=target, out=out).code == 0

    sandbox.write({"device.py": DEVICE.replace("constexpr(1)", "constexpr(5)")})
    outcome = sandbox.run("--shards", 1, "--changed-since", "warm", target=target)
    assert outcome.states == {
        f"test_a.py::test_{way}[{time}]": "failed"
        for way in ("plain", "tuned", "compiled", "graphed")
        for time in ("first", "again")
    }
