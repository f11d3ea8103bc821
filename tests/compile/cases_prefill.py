"""Calls that reach every launch setting of the prefill kernels. `kernlane compile` runs them."""

import pytest
import torch
from delta_rule_inputs import HEADS, indices, layer

from kernlane_kernels import chunk_gated_delta_rule, chunk_kda

pytestmark = pytest.mark.parametrize(
    ("size", "dtype", "tokens"),
    [
        pytest.param(128, torch.bfloat16, 256, id="128-bf16"),
        pytest.param(128, torch.bfloat16, 4096, id="128-bf16-in-segments"),
        pytest.param(128, torch.float16, 256, id="128-fp16"),
        pytest.param(128, torch.float16, 4096, id="128-fp16-in-segments"),
        pytest.param(256, torch.bfloat16, 256, id="256-bf16"),
        pytest.param(128, torch.float32, 256, id="128-fp32"),
        pytest.param(256, torch.float32, 256, id="256-fp32"),
    ],
)


@pytest.mark.parametrize(("backend", "lower_bound"), [("bounded", -5.0), ("general", None)])
def test_kda(size, dtype, tokens, backend, lower_bound):
    chunk_kda(
        **layer(size, dtype, tokens=tokens, requests=1, channel_gate=True),
        initial_state_indices=indices(1),
        A_log=torch.empty(HEADS),
        dt_bias=torch.empty(HEADS * size),
        lower_bound=lower_bound,
        beta_is_raw=True,
        backend=backend,
    )


@pytest.mark.parametrize("v_first", [True, False], ids=["keys-innermost", "values-innermost"])
def test_gdn(size, dtype, tokens, v_first):
    inputs = layer(size, dtype, tokens=tokens, requests=1, channel_gate=False)
    chunk_gated_delta_rule(**inputs, ssm_state_indices=indices(1), state_v_first=v_first)
