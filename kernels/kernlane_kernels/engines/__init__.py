"""The kernels under the names and conventions of `vllm`, `sglang`, `fla` and `transformers`.

Each of those modules has an `install()`. vLLM and SGLang load this file in every process, through the entry
points below, so it imports nothing heavy.
"""

import os
from importlib import import_module


def vllm_plugin() -> None:
    _install_if_asked("vllm")


def sglang_plugin() -> None:
    _install_if_asked("sglang")


def _install_if_asked(engine: str) -> None:
    value = os.environ.get("KERNLANE_KERNELS") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"KERNLANE_KERNELS is {value!r}; expected 0 (off) or 1 (on)")
    if value == "1":
        import_module(f".{engine}", __name__).install()
