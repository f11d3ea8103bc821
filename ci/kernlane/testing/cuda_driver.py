"""Ask the CUDA driver itself about the cards, for a project that has no torch."""

import ctypes
import uuid

from kernlane.model.hardware import Gpu

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


def usable_gpus() -> tuple[Gpu, ...] | None:
    """The visible cards, once the first has given a context. None if there is no driver to ask."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count = ctypes.c_int()
    _call(driver, "cuInit", 0)
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), _device(driver, 0))
    return tuple(_describe(driver, _device(driver, index)) for index in range(count.value))


def _device(driver: ctypes.CDLL, index: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call(driver, "cuDeviceGet", ctypes.byref(device), index)
    return device


def _describe(driver: ctypes.CDLL, device: ctypes.c_int) -> Gpu:
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    _call(driver, "cuDeviceGetName", name, len(name), device)
    _call(driver, "cuDeviceGetUuid_v2", identity, device)
    _call(driver, "cuDeviceGetAttribute", ctypes.byref(major), _MAJOR, device)
    _call(driver, "cuDeviceGetAttribute", ctypes.byref(minor), _MINOR, device)
    _call(driver, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    return Gpu(
        name.value.decode(), (major.value, minor.value), memory.value, str(uuid.UUID(bytes=identity.raw))
    )


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := driver[function](*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}")
