"""The kernels as flash-linear-attention (FLA) calls them.

Delta-rule states are [N, HV, K, V], or [N, HV, V, K] with `state_v_first`. The convolution's is
[N, dim, W], newest last. No slot marks padding.
"""

from .._rebinding import REBINDER, Replacements
from ._backend import register_backend
from ._conv import causal_conv1d, causal_conv1d_fwd, causal_conv1d_update
from ._decode import (
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gated_delta_rule_fwd,
    fused_recurrent_kda,
    fused_recurrent_kda_fwd,
)
from ._prefill import chunk_gated_delta_rule, chunk_kda

__all__ = [
    "causal_conv1d",
    "causal_conv1d_fwd",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_fwd",
    "fused_recurrent_kda",
    "fused_recurrent_kda_fwd",
    "install",
]

DISPATCHED: Replacements = {
    "fla.modules.causal_conv1d.ops": {
        "causal_conv1d_fwd": causal_conv1d_fwd,
        "causal_conv1d_update": causal_conv1d_update,
    },
    "fla.ops.gated_delta_rule.chunk": {"chunk_gated_delta_rule": chunk_gated_delta_rule},
    "fla.ops.kda.chunk": {"chunk_kda": chunk_kda},
    "fla.ops.kda.fused_recurrent": {"fused_recurrent_kda_fwd": fused_recurrent_kda_fwd},
}
# FLA offers its backends no part in this one.
UNDISPATCHED: Replacements = {
    "fla.ops.gated_delta_rule.fused_recurrent": {
        "fused_recurrent_gated_delta_rule_fwd": fused_recurrent_gated_delta_rule_fwd
    }
}


def install() -> None:
    """Make these kernels FLA's first backend. Calls that need gradients stay with FLA."""
    register_backend(DISPATCHED)
    REBINDER.add(UNDISPATCHED)
