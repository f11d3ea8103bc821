"""A compile case, before and after a change that moves one kernel, alters one and makes one spill."""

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
