"""Import the Triton kernels of vLLM and SGLang from their source files, with neither engine installed.

Each engine needs its own build of torch and gigabytes of other packages. Its kernel files need only a few
facts about the platform, so every other module is a stand-in.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

REAL = (
    "sglang.kernels.ops.attention.fla.",
    "sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent",
    "sglang.kernels.ops.mamba.causal_conv1d_triton",
    "sglang.srt.plugins.hook_registry",
    "vllm.model_executor.layers.mamba.ops.causal_conv1d",
    "vllm.models.glm5next.nvidia.ops.third_party.kda.",
    "vllm.models.kimi_k3.nvidia.ops.third_party.kda.",
    "vllm.third_party.flash_linear_attention.ops.",
    "vllm.utils.math_utils",
)


def import_kernels_from(folder: Path) -> None:
    """`folder` holds the unpacked wheels, and einops."""
    sys.path.append(str(folder))
    sys.meta_path.insert(0, _Finder(folder, _facts()))


def _facts() -> dict[str, Any]:
    """What the stand-ins hold, by name. Anything else that they are asked for is a mock."""
    on_gpu = torch.cuda.is_available()
    major, minor = torch.cuda.get_device_capability() if on_gpu else (0, 0)
    sm = 10 * major + minor
    platform = SimpleNamespace(
        is_cuda=lambda: on_gpu,
        is_cuda_alike=lambda: True,
        is_rocm=lambda: False,
        is_cpu=lambda: False,
        is_arch_support_pdl=lambda: sm >= 90,
        is_device_capability=lambda wanted, device_id=0: sm == wanted,
        is_device_capability_family=lambda wanted, device_id=0: sm // 10 == wanted // 10,
        has_device_capability=lambda wanted, device_id=0: sm >= wanted,
        get_device_name=torch.cuda.get_device_name,
    )
    platform.get_device_capability = lambda index=0: SimpleNamespace(major=major, minor=minor)
    absent = ("is_hip", "is_gfx95_supported", "use_gfx115_kernels", "is_batch_invariant_mode_enabled")
    return dict.fromkeys(absent, lambda: False) | {
        "BaseFusedOp": _TritonOp,
        "CustomOp": _CustomOp,
        "NULL_BLOCK_ID": 0,
        "PAD_SLOT_ID": -1,
        "async_tensor_h2d": lambda data, device, dtype=None: torch.as_tensor(data, dtype=dtype).to(device),
        "current_platform": platform,
        "envs": SimpleNamespace(
            SGLANG_ENABLE_FP8_BLOCK_GEMV=SimpleNamespace(get=lambda: False), VLLM_BATCH_INVARIANT=False
        ),
        "get_device_sm": lambda: sm,
        "is_arch_support_pdl": platform.is_arch_support_pdl,
        "is_cuda": platform.is_cuda,
        "is_sm90_supported": lambda: major == 9,
        "kda_packed_decode": SimpleNamespace(covered=lambda *tensors: False),  # a CUDA kernel
        "tl": tl,
        "tldevice": libdevice,
        "torch_release": (2, 10),
        "triton": triton,
        "triton_kernel_dispatcher_with_warmup": _launcher,
    }


class _TritonOp:
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_triton(*args, **kwargs)  # type: ignore[attr-defined]


class _CustomOp:
    register = staticmethod(lambda name: lambda layer: layer)


def _launcher(kernel: Any, warmup_inputs: object) -> Callable[..., Any]:
    """vLLM's decorator for a function that gives a grid and options. Only the L2 norm has it."""

    def decorate(plan: Callable[..., Any]) -> Callable[..., None]:
        def launch(x: torch.Tensor, y: torch.Tensor, eps: float, block_dim: int) -> None:
            grid, options = plan(x, y, eps, block_dim)
            kernel[grid](x, y, eps, **options)

        return launch

    return decorate


class _Finder(MetaPathFinder, Loader):
    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder, self.facts = folder, facts

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        *packages, _ = parts = name.split(".")
        if parts[0] not in ("sglang", "vllm"):
            return None
        if name.startswith(REAL):
            return PathFinder.find_spec(name, [str(self.folder.joinpath(*packages))])
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Any:
            dotted = f"{module.__name__}.{name}"
            if (
                name.startswith("__")
                or dotted.startswith(REAL)
                or any(r.startswith(f"{dotted}.") for r in REAL)
            ):
                raise AttributeError(name)  # so that it is imported
            return self.facts.get(name, MagicMock())

        module.__getattr__ = look_up  # type: ignore[method-assign]
