"""Where a kernel runs, and the arithmetic of its grid."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
import triton

INTERPRETING: bool = triton.knobs.runtime.interpret


def launch_device(name: str, tensor: torch.Tensor) -> torch.device:
    """The device of a call's first tensor, once it is known that Triton can run there."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} is {type(tensor).__name__}; expected a tensor")
    if tensor.is_cuda or (tensor.is_cpu and (INTERPRETING or _driver_takes_cpu_tensors())):
        return tensor.device
    raise ValueError(
        f"{name} is on device {tensor.device}; expected a CUDA device, "
        "or the CPU with TRITON_INTERPRET=1 set before Triton is imported"
    )


def _driver_takes_cpu_tensors() -> bool:
    """True under a stand-in driver that compiles for a card which is not here."""
    try:
        return bool(triton.runtime.driver.active.get_active_torch_device().type == "cpu")
    except RuntimeError:  # no GPU, so no driver at all
        return False


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whichever one holds the tensors."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


@cache
def architecture(device: torch.device) -> int | str:
    """What kernels are compiled for, such as "gfx942", or 90, which the interpreter also gives."""
    if INTERPRETING:
        return 90
    with launching_on(device):
        arch: int | str = triton.runtime.driver.active.get_current_target().arch
    return arch


def has_hopper_gluon(device: torch.device) -> bool:
    """Whether kernels can run that are written for Hopper in Gluon, which Triton cannot interpret."""
    return not INTERPRETING and architecture(device) == 90


@cache
def multiprocessors(device: torch.device) -> int:
    """The card's SM count. With no card, an H100's, so that calls take the same paths as on one."""
    return (
        int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 132
    )


# Triton's own versions of these two go through its constexpr machinery, at microseconds a call.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
