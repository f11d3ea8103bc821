"""The operators under test, described so that one test can serve them all.

Each engine has its own name for the same thing. Tests speak of `pool`, `slots`, `boundaries` and so on, and
`Operator.names` translates. A role that maps to None is implied by the other arguments, or is not offered.
"""

from dataclasses import dataclass, field

import pytest


@dataclass(frozen=True)
class Operator:
    function: str
    family: str
    names: dict
    options: dict = field(default_factory=dict)
    decodes: bool = False

    def __str__(self):
        return "-".join(filter(None, [self.function, self.options.get("backend")]))

    @property
    def typical_lengths(self):
        """Few tokens, since the interpreter is slow, but in a prefill the first spans two chunks."""
        return (3 if self.decodes else 70 if self.family == "conv" else 35, 1, 2)


CONV_UPDATE = Operator(
    "causal_conv1d_update",
    "conv",
    {
        "pool": "conv_state",
        "slots": "conv_state_indices",
        "boundaries": "query_start_loc",
        "accepted": "num_accepted_tokens",
        "has_initial_state": None,
    },
    decodes=True,
)
CONV_PREFILL = Operator(
    "causal_conv1d_fn",
    "conv",
    {"pool": "conv_states", "slots": "cache_indices", "boundaries": "query_start_loc"},
)

_DELTA_NAMES = {
    "pool": "initial_state",
    "slots": "ssm_state_indices",
    "boundaries": "cu_seqlens",
    "accepted": "num_accepted_tokens",
    "normalize": "use_qk_l2norm_in_kernel",
}
_RETURN_STATE = {"state_v_first": True, "output_final_state": True}

KDA_DECODE = Operator(
    "fused_recurrent_kda",
    "kda",
    _DELTA_NAMES | {"raw_gate": "compute_gate", "raw_beta": "sigmoid_beta"},
    decodes=True,
)
GDN_DECODE = Operator("fused_recurrent_gated_delta_rule", "gdn", _DELTA_NAMES, _RETURN_STATE, decodes=True)
GDN_PREFILL = Operator("chunk_gated_delta_rule", "gdn", _DELTA_NAMES, _RETURN_STATE)

_KDA_PREFILL_NAMES = _DELTA_NAMES | {
    "slots": "initial_state_indices",
    "a_log": "A_log",
    "g_bias": "dt_bias",
    "raw_gate": None,
    "raw_beta": "beta_is_raw",
}
KDA_BOUNDED = Operator("chunk_kda", "kda", _KDA_PREFILL_NAMES, {"backend": "bounded"})
KDA_GENERAL = Operator("chunk_kda", "kda", _KDA_PREFILL_NAMES, {"backend": "general"})
KDA_EXTEND = Operator(
    "kda_extend",
    "kda",
    _KDA_PREFILL_NAMES
    | {"pool": "ssm_states", "slots": "cache_indices", "boundaries": "query_start_loc", "normalize": None},
    {"backend": "general"},
)
KDA_FUNCTIONAL = Operator(
    "chunk_kda_fwd",
    "kda",
    _KDA_PREFILL_NAMES
    | {"slots": None, "raw_gate": "use_gate_in_kernel", "raw_beta": "use_beta_sigmoid_in_kernel"},
    _RETURN_STATE,
)

# One entry for each distinct piece of device code, which is what costs time to compile.
KERNELS = [CONV_UPDATE, CONV_PREFILL, KDA_DECODE, GDN_DECODE, KDA_BOUNDED, KDA_GENERAL, GDN_PREFILL]
# Every entry point. `kda_extend` stands for the general backend, to spare the interpreter a repeat.
OPERATORS = [operator for operator in KERNELS if operator is not KDA_GENERAL] + [KDA_EXTEND, KDA_FUNCTIONAL]

POOLED = [operator for operator in OPERATORS if operator.names["slots"]]
DECODERS = [operator for operator in OPERATORS if operator.decodes]
CONV = [operator for operator in OPERATORS if operator.family == "conv"]
DELTA_RULE = [operator for operator in KERNELS if operator.family != "conv"]
KDA = [operator for operator in KERNELS if operator.family == "kda"]
GDN = [operator for operator in KERNELS if operator.family == "gdn"]
CHUNKED = [operator for operator in DELTA_RULE if not operator.decodes]


def each(operators):
    return pytest.mark.parametrize("operator", operators, ids=str)
