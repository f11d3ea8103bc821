import torch
import triton
import triton.language as tl


@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 42.0)


def test_fill():
    fill[(1,)](torch.empty(64), BLOCK=64)
