"""Triton kernels for hybrid models. Torch and Triton load with the first operator that is used.

vLLM, SGLang, FLA and transformers have functions of these names that mean other things: another layout of the
state, other padding, other results. To replace one of theirs, use that engine's module in `engines`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .conv.prefill import causal_conv1d_fn
    from .conv.update import causal_conv1d_update
    from .conv_kda.step import fused_conv_recurrent_kda
    from .delta_rule.chunked import chunk_gated_delta_rule, chunk_kda, chunk_kda_fwd, kda_extend
    from .delta_rule.recurrent import fused_recurrent_gated_delta_rule, fused_recurrent_kda
    from .logged.log import decode_log, flush_decode_log
    from .logged.step import logged_recurrent_gated_delta_rule, logged_recurrent_kda
    from .nsa.selection import nsa_selection_forward
    from .vdn.factors import can_use_vdn_delta_factors, delta_factor_apply, vdn_delta_factors

__all__ = [
    "can_use_vdn_delta_factors",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_kda_fwd",
    "decode_log",
    "delta_factor_apply",
    "flush_decode_log",
    "fused_conv_recurrent_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "kda_extend",
    "logged_recurrent_gated_delta_rule",
    "logged_recurrent_kda",
    "nsa_selection_forward",
    "vdn_delta_factors",
]

_MODULE_OF = {
    "can_use_vdn_delta_factors": ".vdn.factors",
    "causal_conv1d_fn": ".conv.prefill",
    "causal_conv1d_update": ".conv.update",
    "chunk_gated_delta_rule": ".delta_rule.chunked",
    "chunk_kda": ".delta_rule.chunked",
    "chunk_kda_fwd": ".delta_rule.chunked",
    "decode_log": ".logged.log",
    "delta_factor_apply": ".vdn.factors",
    "flush_decode_log": ".logged.log",
    "fused_conv_recurrent_kda": ".conv_kda.step",
    "fused_recurrent_gated_delta_rule": ".delta_rule.recurrent",
    "fused_recurrent_kda": ".delta_rule.recurrent",
    "kda_extend": ".delta_rule.chunked",
    "logged_recurrent_gated_delta_rule": ".logged.step",
    "logged_recurrent_kda": ".logged.step",
    "nsa_selection_forward": ".nsa.selection",
    "vdn_delta_factors": ".vdn.factors",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    operator = globals()[name] = getattr(import_module(_MODULE_OF[name], __name__), name)
    return operator


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
