"""What the test side asks of CUDA. Only `visible_gpus` imports torch or starts CUDA."""

import functools
import gc
import importlib.util
from types import ModuleType, SimpleNamespace
from typing import Any

from kernlane.model.hardware import GIB, Gpu
from kernlane.testing.after_import import imported


def visible_gpus() -> tuple[Gpu, ...]:
    if importlib.util.find_spec("torch") is None:
        return ()
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    return tuple(
        Gpu(card.name, (card.major, card.minor), card.total_memory, str(getattr(card, "uuid", "")))
        for card in cards
    )


def pending_fault() -> str | None:
    """Wait for every launched kernel, and return the error that leaves CUDA unusable, if any."""
    if (cuda := _cuda_in_use()) is None:
        return None
    try:
        for device in _devices_in_use(cuda):
            cuda.synchronize(device)
    except RuntimeError as error:
        return str(error)
    return None


def take_peak_bytes() -> int | None:
    """The most that torch allocated on any one GPU since the last call."""
    if (cuda := _cuda_in_use()) is None:
        return None
    devices = _devices_in_use(cuda)
    peak = max(int(cuda.max_memory_allocated(device)) for device in devices)
    # Workers share the card, so none may sit on the cache of a large test.
    if any(cuda.memory_reserved(device) > GIB for device in devices):
        gc.collect()
        cuda.empty_cache()
    for device in devices:
        cuda.reset_peak_memory_stats(device)
    return peak


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error is, or was raised while handling, a failed allocation."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return True
        if isinstance(error, RuntimeError) and any(
            s in str(error) for s in ("out of memory", "ALLOC_FAILED")
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


def hold_cuda() -> Any:
    """`torch.cuda` as it was when first asked for. Tests mock it, to play a machine with other cards."""
    return _copy_of_cuda(torch) if (torch := imported("torch")) else None


@functools.cache
def _copy_of_cuda(torch: ModuleType) -> SimpleNamespace | None:
    cuda = getattr(torch, "cuda", None)
    return cuda and SimpleNamespace(**{name: getattr(cuda, name, None) for name in dir(cuda)})


def _cuda_in_use() -> Any:
    cuda = hold_cuda()
    return cuda if cuda is not None and cuda.is_initialized() else None


def _devices_in_use(cuda: Any) -> list[int]:
    # Touching any other device would cost a context on it.
    current = cuda.current_device()
    return [
        index for index in range(cuda.device_count()) if index == current or cuda.max_memory_reserved(index)
    ]
