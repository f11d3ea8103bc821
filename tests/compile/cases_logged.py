"""Calls that reach every launch setting of logged decoding. `kernlane compile` runs them."""

import pytest
import torch
from delta_rule_inputs import HEADS, indices, layer

from kernlane_kernels import (
    decode_log,
    flush_decode_log,
    logged_recurrent_gated_delta_rule,
    logged_recurrent_kda,
)


@pytest.mark.parametrize("channel_gate", [True, False], ids=["kda", "gdn"])
@pytest.mark.parametrize(
    ("size", "dtype", "pool_dtype", "raw_gate"),
    [
        pytest.param(128, torch.bfloat16, torch.float32, True, id="fp32-pool"),
        pytest.param(128, torch.bfloat16, torch.bfloat16, False, id="bf16-pool"),
        pytest.param(64, torch.bfloat16, torch.float32, True, id="narrow"),
        pytest.param(256, torch.bfloat16, torch.float32, True, id="wide"),
        pytest.param(256, torch.float32, torch.float32, False, id="wide-fp32"),
    ],
)
def test_step_and_flush(channel_gate, size, dtype, pool_dtype, raw_gate):
    step = layer(size, dtype, channel_gate=channel_gate, requests=4)
    pool = step.pop("initial_state").to(pool_dtype)
    batch = {"ssm_state_indices": indices(4), "num_accepted_tokens": indices(4)}
    batch |= {"pool": pool, "log": decode_log(pool, channel_gate)}
    if raw_gate:
        step |= {"compute_gate": True, "a_log": torch.empty(HEADS), "sigmoid_beta": True}
        step["g_bias"] = torch.empty(HEADS, size if channel_gate else 1)
    (logged_recurrent_kda if channel_gate else logged_recurrent_gated_delta_rule)(**step, **batch)
    flush_decode_log(**batch)
