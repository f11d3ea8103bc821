"""Let Triton's interpreter run the engines' own kernels, which were written for the compiler alone."""

import sys
from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder


class Counter(int):
    """To the compiler, a loop's counter is a tensor."""

    def to(self, dtype):
        return self


def counters(*bounds):
    return list(map(Counter, range(*bounds)))


def late_bound(name):
    """The interpreter swaps the functions in `tl` during a launch, and misses those under other names."""
    return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)


def dot(builder, a, b, *options, multiply=InterpreterBuilder.create_dot):
    """The interpreter would multiply the bits of bf16 values, as integers."""
    widened = (builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
    return multiply(builder, *widened, *options)


def suit_the_interpreter(*packages):
    """Adapt the modules that have been imported from these packages. Nothing changes on a GPU."""
    if not triton.knobs.runtime.interpret:
        return
    InterpreterBuilder.create_dot = dot
    Autotuner._bench = lambda *args, **kwargs: [0.0]  # settings are pruned as on a card, and then all tie
    torch.cuda.device = torch.cpu.device = lambda index: nullcontext()
    for module in [m for name, m in sys.modules.items() if name.partition(".")[0] in packages]:
        names = vars(module)
        names["range"] = counters
        for name, value in names.items():
            if value is libdevice:
                names[name] = tl
            elif name in ("exp", "exp2", "gather", "log", "log2") and value is getattr(tl, name):
                names[name] = late_bound(name)
            while isinstance(value, triton.runtime.KernelInterface):
                value = value.fn
