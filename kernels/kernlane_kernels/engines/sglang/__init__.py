"""The kernels as SGLang calls them.

Delta-rule states end in [V, K], for GDN too, and prefill updates the pool. Negative slots mark padding.
"""

from functools import cache, partial

from .._fallback import serve
from .._rebinding import Replacements
from ._conv import causal_conv1d_fn, causal_conv1d_update
from ._decode import (
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_recurrent_gated_delta_rule_update,
    fused_recurrent_kda,
    fused_recurrent_kda_packed_decode,
    fused_sigmoid_gating_delta_rule_update,
)
from ._prefill import chunk_gated_delta_rule, chunk_kda

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_gated_delta_rule_update",
    "fused_recurrent_kda",
    "fused_recurrent_kda_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "install",
]

_FLA = "sglang.kernels.ops.attention.fla"
REPLACEMENTS: Replacements = {
    "sglang.kernels.ops.mamba.causal_conv1d_triton": {
        "causal_conv1d_fn": causal_conv1d_fn,
        "causal_conv1d_update": causal_conv1d_update,
    },
    f"{_FLA}.chunk": {"chunk_gated_delta_rule": chunk_gated_delta_rule},
    f"{_FLA}.kda": {"chunk_kda": chunk_kda, "fused_recurrent_kda": fused_recurrent_kda},
    f"{_FLA}.fused_recurrent": {
        "fused_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
        "fused_recurrent_gated_delta_rule_packed_decode": fused_recurrent_gated_delta_rule_packed_decode,
        "fused_recurrent_gated_delta_rule_update": fused_recurrent_gated_delta_rule_update,
        "fused_recurrent_kda_packed_decode": fused_recurrent_kda_packed_decode,
    },
    "sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent": {
        "fused_sigmoid_gating_delta_rule_update": fused_sigmoid_gating_delta_rule_update
    },
}


@cache  # SGLang would add the hooks a second time
def install() -> None:
    """Register hooks around SGLang's Triton kernels, which it applies when it has loaded its plugins.

    That holds for this process. `KERNLANE_KERNELS=1` does the same in all of SGLang's workers.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for module, functions in REPLACEMENTS.items():
        for name, ours in functions.items():
            HookRegistry.register(f"{module}.{name}", partial(serve, ours), HookType.AROUND)
