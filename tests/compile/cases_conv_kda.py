"""Calls that reach every launch setting of the one-launch decode step. `kernlane compile` runs them."""

import pytest
import torch
from delta_rule_inputs import SLOTS, indices

from kernlane_kernels import fused_conv_recurrent_kda

HEADS, WIDTH, TOKENS, DRAFTS = 64, 4, 16, 4


@pytest.mark.parametrize(
    ("requests", "key_heads", "size", "dtype", "pool_dtype", "speculative"),
    [
        pytest.param(1, 64, 128, torch.bfloat16, torch.float32, False, id="usual"),
        pytest.param(8, 64, 128, torch.bfloat16, torch.float32, False, id="crowded"),
        pytest.param(8, 64, 128, torch.bfloat16, torch.float32, True, id="crowded-speculative"),
        pytest.param(8, 64, 128, torch.bfloat16, torch.bfloat16, False, id="whole-rows"),
        pytest.param(8, 32, 256, torch.float32, torch.float32, True, id="wide-grouped-speculative"),
    ],
)
def test_step(requests, key_heads, size, dtype, pool_dtype, speculative):
    channels = (2 * key_heads + HEADS) * size
    fused_conv_recurrent_kda(
        x=torch.empty(1, TOKENS, channels, dtype=dtype),
        conv_state=torch.empty(SLOTS, WIDTH - 2 + DRAFTS, channels, dtype=dtype).mT,
        weight=torch.empty(channels, WIDTH),
        bias=torch.empty(channels),
        g=torch.empty(1, TOKENS, HEADS, size, dtype=dtype),
        beta=torch.empty(1, TOKENS, HEADS, dtype=dtype),
        initial_state=torch.empty(2, HEADS, size, size, dtype=pool_dtype),
        cu_seqlens=indices(requests + 1),
        ssm_state_indices=indices(requests, DRAFTS) if speculative else indices(requests),
        num_accepted_tokens=indices(requests) if speculative else None,
        sigmoid_beta=True,
        compute_gate=True,
        a_log=torch.empty(HEADS),
        g_bias=torch.empty(HEADS * size),
    )
