"""The kernels as vLLM calls them.

Delta-rule states end in [V, K], for GDN too. Slot 0 marks padding, as negative slots do. The convolution's
step writes its output over x.
"""

from .._rebinding import REBINDER, Replacements
from . import _decode, _prefill
from ._conv import causal_conv1d_fn, causal_conv1d_update
from ._decode import (
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_recurrent_kda,
    fused_recurrent_kda_packed_decode,
    fused_sigmoid_gating_delta_rule_update,
)
from ._prefill import chunk_gated_delta_rule, chunk_kda, chunk_kda_with_fused_gate

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_kda_with_fused_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_kda",
    "fused_recurrent_kda_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "install",
]

_SHARED = "vllm.third_party.flash_linear_attention.ops"
_GLM = "vllm.models.glm5next.nvidia.ops.third_party.kda"
_KIMI = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
REPLACEMENTS: Replacements = {
    "vllm.model_executor.layers.mamba.ops.causal_conv1d": {
        "causal_conv1d_fn": causal_conv1d_fn,
        "causal_conv1d_update": causal_conv1d_update,
    },
    f"{_SHARED}.chunk": {"chunk_gated_delta_rule": chunk_gated_delta_rule},
    f"{_SHARED}.fused_recurrent": {
        "fused_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
        "fused_recurrent_gated_delta_rule_packed_decode": fused_recurrent_gated_delta_rule_packed_decode,
    },
    f"{_SHARED}.fused_sigmoid_gating": {
        "fused_sigmoid_gating_delta_rule_update": fused_sigmoid_gating_delta_rule_update
    },
    f"{_SHARED}.kda": {"chunk_kda": chunk_kda, "fused_recurrent_kda": _decode.glm_recurrent_kda},
    f"{_GLM}.kernels": {
        "chunk_kda_with_fused_gate": _prefill.glm_chunk_kda,
        "fused_recurrent_kda": _decode.glm_recurrent_kda,
    },
    f"{_KIMI}.chunk": {"chunk_kda_with_fused_gate": _prefill.kimi_chunk_kda},
    f"{_KIMI}.fused_recurrent": {
        "fused_recurrent_kda": _decode.kimi_recurrent_kda,
        "fused_recurrent_kda_packed_decode": fused_recurrent_kda_packed_decode,
    },
}


def install() -> None:
    """Replace vLLM's Triton kernels in this process. `KERNLANE_KERNELS=1` does so in all of its workers."""
    REBINDER.add(REPLACEMENTS)
