"""The machine's GPUs, from NVML."""

import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from kernlane.model.hardware import Gpu, Health, Machine


def read_machine(*, with_gpus: bool) -> Machine:
    """This machine, with the GPUs that an inherited CUDA_VISIBLE_DEVICES leaves to us."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    driver, gpus = _inventory() if with_gpus else (None, [])
    return Machine(platform.machine(), cores, driver, visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES")))


def read_health() -> dict[str, Health]:
    """Of each card that answers, by its UUID."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return {}
    try:
        indices = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices]
        return {_ask(pynvml.nvmlDeviceGetUUID, card): _health(card) for card in handles if card is not None}
    finally:
        pynvml.nvmlShutdown()


def visible(gpus: Sequence[Gpu], devices: str | None) -> tuple[Gpu, ...]:
    """Read the variable as CUDA does: indices or UUID prefixes, up to the first that matches nothing."""
    if devices is None:
        return tuple(gpus)
    chosen = []
    for word in map(str.strip, devices.split(",")):
        if word.isdecimal():
            matches = gpus[int(word) : int(word) + 1]
        else:
            matches = [gpu for gpu in gpus if word and gpu.uuid.startswith(word)]
        if len(matches) != 1:
            break
        chosen.append(matches[0])
    return tuple(dict.fromkeys(chosen))


def _inventory() -> tuple[str | None, list[Gpu]]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None, []
    try:
        count = _ask(pynvml.nvmlDeviceGetCount) or 0
        return _ask(pynvml.nvmlSystemGetDriverVersion), [_describe(index) for index in range(count)]
    finally:
        pynvml.nvmlShutdown()


def _describe(index: int) -> Gpu:
    handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return Gpu("a GPU that does not answer")
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "a GPU with no name",
        capability=(capability[0], capability[1]) if capability else None,
        memory_bytes=memory.total if memory else None,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle) or str(index),
    )


def _health(handle: object) -> Health:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    counter = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    return Health(memory.used if memory else None, _ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *counter))


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
