"""A card that is not there, as Triton and torch see it. Each is changed as soon as it has been imported."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from kernlane.config.targets import Target
from kernlane.testing import internals
from kernlane.testing.after_import import after_import

_TENSOR_MEMORY_COLUMNS = 512
_MAX_THREADS = 1024

# What has been launched, by its hash.
launched: dict[str, Any] = {}


def install(target: Target) -> None:
    """Import neither, since a conftest.py may first set the variables that they read."""

    def change_torch(_: ModuleType) -> None:
        from kernlane.testing import stand_in_torch

        stand_in_torch.install(target, capability_of(target), warp_size(target))

    after_import("torch", change_torch)
    after_import("triton", lambda triton: _change_triton(triton, target))


def capability_of(target: Target) -> tuple[int, int]:
    """torch calls gfx942 9.4."""
    return target.capability or (int(str(target.gfx)[3:-2]), int(str(target.gfx)[-2]))


def warp_size(target: Target) -> int:
    return 64 if target.gfx and target.gfx.startswith("gfx9") else 32


class StandInDriver:
    """Answers what Triton and ordinary wrappers ask of a driver before a launch."""

    def __init__(self, target: Target) -> None:
        from triton.backends.compiler import GPUTarget

        major, minor = capability_of(target)
        backend, arch = ("hip", target.gfx) if target.gfx else ("cuda", 10 * major + minor)
        self._target = GPUTarget(backend, arch, warp_size(target))
        properties = {
            "max_shared_mem": target.shared_bytes,
            "max_num_regs": 65536,
            "multiprocessor_count": target.multiprocessors,
            "warpSize": warp_size(target),
        }
        self.utils = SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """The autotuner calls this for each of its settings, so each gets compiled."""

        def launch_once(launch: Callable[[], object], **_: object) -> list[float]:
            launch()
            return [0.0, 0.0, 0.0]

        return launch_once


def _change_triton(triton: ModuleType, target: Target) -> None:
    triton.runtime.driver.set_active(StandInDriver(target))
    run = triton.JITFunction.run

    def compile_instead(function: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = run(function, *args, **kwargs | {"warmup": True})
        _check_fit(kernel, target)
        launched[kernel.hash] = kernel
        return kernel

    triton.JITFunction.run = compile_instead
    # With its cache, the autotuner would compile one setting of many, and store made-up times for the card.
    triton.runtime.Autotuner.check_disk_cache = lambda tuner, key, configs, benchmark: benchmark()


def _check_fit(kernel: Any, target: Target) -> None:
    """Raise what the card would, so that the autotuner drops the same settings as it would there."""
    from triton.runtime.errors import OutOfResources

    if (shared := kernel.metadata.shared) > target.shared_bytes:
        raise OutOfResources(shared, target.shared_bytes, f"shared memory for {kernel.name}")
    # It came with Blackwell, whose desktop cards (12.x) lack it.
    has_tensor_memory = target.capability and target.capability[0] >= 10 and target.capability[0] != 12
    if has_tensor_memory and (columns := internals.tensor_memory_columns(kernel)) > _TENSOR_MEMORY_COLUMNS:
        raise OutOfResources(columns, _TENSOR_MEMORY_COLUMNS, f"tensor memory for {kernel.name}")
    if (threads := kernel.metadata.num_warps * warp_size(target)) > _MAX_THREADS:
        raise OutOfResources(threads, _MAX_THREADS, f"threads for {kernel.name}")
