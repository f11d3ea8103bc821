"""Compile Triton kernels for a card that is not there: a stand-in driver, and launches as warm-ups."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from kernlane.config.targets import Target
from kernlane.model.results import CompiledKernel
from kernlane.testing import internals
from kernlane.testing.recorder import COMPILED

_TENSOR_MEMORY_COLUMNS = 512


class StandInDriver:
    """Answers what Triton and ordinary wrappers ask of a driver before a launch."""

    def __init__(self, capability: tuple[int, int], shared_bytes: int) -> None:
        self._target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
        self.utils = SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": shared_bytes})

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """The autotuner calls this for each of its settings, so each gets compiled."""

        def launch_once(launch: Callable[[], object], **_: object) -> list[float]:
            launch()
            return [0.0, 0.0, 0.0]

        return launch_once


class CompileOnly:
    """Records each kernel that a case launches, and fails the launch where the card would."""

    def __init__(self, target: Target) -> None:
        assert target.capability is not None
        assert target.shared_bytes is not None
        self._shared_limit = target.shared_bytes
        # It came with Blackwell, whose desktop cards (12.x) lack it.
        self._has_tensor_memory = target.capability[0] >= 10 and target.capability[0] != 12
        self._compiled: dict[str, CompiledKernel] = {}
        triton.runtime.driver.set_active(StandInDriver(target.capability, target.shared_bytes))
        run = triton.JITFunction.run

        def compile_instead(function: Any, *args: Any, **kwargs: Any) -> Any:
            kernel = run(function, *args, **kwargs | {"warmup": True})
            self._check(kernel)
            self._compiled[kernel.hash] = _describe(kernel)
            return kernel

        triton.JITFunction.run = compile_instead

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        self._compiled = {}
        try:
            yield
        finally:
            item.stash[COMPILED] = list(self._compiled.values())
        if not self._compiled:
            pytest.fail("the case launched no Triton kernel, so it checked nothing", pytrace=False)

    def _check(self, kernel: Any) -> None:
        """Raise what the card would, so that the autotuner drops the same settings as it would there."""
        if (shared := kernel.metadata.shared) > self._shared_limit:
            raise OutOfResources(shared, self._shared_limit, f"shared memory for {kernel.name}")
        if (
            self._has_tensor_memory
            and (columns := internals.tensor_memory_columns(kernel)) > _TENSOR_MEMORY_COLUMNS
        ):
            raise OutOfResources(columns, _TENSOR_MEMORY_COLUMNS, f"tensor memory for {kernel.name}")


@functools.cache
def _describe(kernel: Any) -> CompiledKernel:
    metadata, names = kernel.metadata, kernel.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items() if value is not None}
    setting = constants | {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
    usage = _resource_usage(kernel.asm["cubin"])
    return CompiledKernel(
        name=kernel.name,
        setting=", ".join(f"{name}={value}" for name, value in setting.items()),
        shared_bytes=metadata.shared,
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
    )


def _resource_usage(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", report)}
