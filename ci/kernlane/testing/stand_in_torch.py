"""torch's view of a card that is not there: `torch.cuda` describes it, and its tensors live on the CPU."""

import contextlib
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernlane.config.targets import Target
from kernlane.model.hardware import GIB

_MEMORY_BYTES = 80 * GIB
_L2_BYTES = 50 * 2**20
_RESERVED_SHARED_BYTES = 1024  # NVIDIA's driver keeps this much of a multiprocessor's for each block.


def install(target: Target, capability: tuple[int, int], warp_size: int) -> None:
    major, minor = capability
    reserved_bytes = 0 if target.gfx else _RESERVED_SHARED_BYTES
    card = SimpleNamespace(
        name=f"AMD Instinct {target.name.upper()}" if target.gfx else f"NVIDIA {target.gpu}",
        major=major,
        minor=minor,
        gcnArchName=target.gfx or "",
        total_memory=_MEMORY_BYTES,
        multi_processor_count=target.multiprocessors,
        warp_size=warp_size,
        shared_memory_per_block=target.shared_bytes if target.gfx else 48 * 1024,
        shared_memory_per_block_optin=target.shared_bytes,
        shared_memory_per_multiprocessor=(target.shared_bytes or 0) + reserved_bytes,
        regs_per_multiprocessor=65536,
        max_threads_per_block=1024,
        # Cards for data centres hold more threads than those for desktops.
        max_threads_per_multi_processor=2048 if capability == (8, 0) or major in (9, 10) else 1536,
        L2_cache_size=_L2_BYTES,
    )
    stream = SimpleNamespace(cuda_stream=0, synchronize=_always(None))
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": (major, minor),
        "get_device_properties": card,
        "get_arch_list": [target.gfx or f"sm_{major}{minor}"],
        "is_bf16_supported": major >= 8,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "is_current_stream_capturing": False,
        "current_stream": stream,
        "default_stream": stream,
        **dict.fromkeys(["init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    for name in ("mark", "range_push", "range_pop"):
        setattr(torch.cuda.nvtx, name, _always(None))
    torch.cuda.device = _AnyDevice  # type: ignore[assignment, misc]
    # Libraries tell the two makers apart by these.
    torch.version.cuda, torch.version.hip = (
        (None, "7.0") if target.gfx else (torch.version.cuda or "13.0", None)
    )
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_cpu)  # type: ignore[assignment]
    set_default = torch.set_default_device
    torch.set_default_device = lambda device: set_default(_on_cpu(device))
    _OnCpu().__enter__()  # type: ignore[no-untyped-call]


def _always(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


class _AnyDevice(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class _OnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _on_cpu(kwargs["device"])
        if func is torch.Tensor.to:
            args = [args[0], *("cpu" if type(arg) is int else _on_cpu(arg) for arg in args[1:])]
        return func(*args, **kwargs)


def _on_cpu(value: Any) -> Any:
    names_card = isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))
    return "cpu" if names_card else value
