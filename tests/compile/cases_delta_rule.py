"""Calls that reach every launch setting of delta-rule decoding. `kernlane compile` runs them."""

import pytest
import torch
from delta_rule_inputs import HEADS, indices, layer

from kernlane_kernels import fused_recurrent_gated_delta_rule, fused_recurrent_kda

DRAFTS = 4

pytestmark = [
    # The tuned size, and the size and type that need the most registers and shared memory.
    pytest.mark.parametrize(
        ("size", "dtype"), [(128, torch.bfloat16), (256, torch.float32)], ids=["128-bf16", "256-fp32"]
    ),
    pytest.mark.parametrize("requests", [2, 8], ids=["few-states", "many-states"]),
]


def slots(requests, speculative):
    if speculative:
        return {"ssm_state_indices": indices(requests, DRAFTS), "num_accepted_tokens": indices(requests)}
    return {"ssm_state_indices": indices(requests)}


@pytest.mark.parametrize("speculative", [False, True], ids=["plain", "speculative"])
@pytest.mark.parametrize("lower_bound", [-5.0, None], ids=["bounded", "softplus"])
def test_kda_decode(size, dtype, requests, lower_bound, speculative):
    gate = {"a_log": torch.empty(HEADS), "g_bias": torch.empty(HEADS * size), "lower_bound": lower_bound}
    inputs = layer(size, dtype, requests=requests, channel_gate=True) | slots(requests, speculative)
    fused_recurrent_kda(**inputs, **gate, compute_gate=True, sigmoid_beta=True)


@pytest.mark.parametrize("speculative", [False, True], ids=["plain", "speculative"])
@pytest.mark.parametrize("v_first", [True, False], ids=["keys-innermost", "values-innermost"])
def test_gdn_decode(size, dtype, requests, v_first, speculative):
    inputs = layer(size, dtype, requests=requests, channel_gate=False) | slots(requests, speculative)
    fused_recurrent_gated_delta_rule(**inputs, state_v_first=v_first)


@pytest.mark.parametrize("channel_gate", [True, False], ids=["kda", "gdn"])
def test_a_tree_of_drafts_with_raw_gates(size, dtype, requests, channel_gate):
    inputs = layer(size, dtype, requests=requests, channel_gate=channel_gate) | {
        "ssm_state_indices": indices(requests),
        "draft_states": torch.empty(1, DRAFTS, HEADS, size, size),
        "draft_rows": indices(requests),
        "draft_parents": indices(requests, DRAFTS),
        "beta_scale": 2.0,
    }
    rates = torch.empty(HEADS)
    if channel_gate:
        fused_recurrent_kda(**inputs, a_log=rates, compute_gate=True, sigmoid_beta=True)
    else:
        raw = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        fused_recurrent_gated_delta_rule(**inputs, **raw, A_log=rates, dt_bias=rates, state_v_first=True)
