"""Plain torch references, with the names and signatures of `kernlane_kernels`.

They run on any device and compute in fp32, or in float64 when the activations are float64. They are written
to be read, not to be quick: they loop over requests on the host, and leave most argument checks, including
those of `validate_data`, to the kernels.
"""

from kernlane_refs.conv import causal_conv1d_fn, causal_conv1d_update
from kernlane_refs.conv_kda import fused_conv_recurrent_kda
from kernlane_refs.delta_rule.gdn import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from kernlane_refs.delta_rule.kda import chunk_kda, chunk_kda_fwd, fused_recurrent_kda, kda_extend
from kernlane_refs.delta_rule.logged import (
    decode_log,
    flush_decode_log,
    logged_recurrent_gated_delta_rule,
    logged_recurrent_kda,
)
from kernlane_refs.nsa import nsa_selection_forward
from kernlane_refs.vdn import delta_factor_apply, vdn_delta_factors

__all__ = [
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
