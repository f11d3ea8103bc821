"""Calls that reach every launch setting of the NSA kernels. `kernlane compile` runs them."""

import pytest
import torch

from kernlane_kernels import nsa_selection_forward


# Each setting is taken at its widest rows and with whole steps of keys, where it needs the most memory.
@pytest.mark.parametrize(
    ("group", "size", "block_size", "dtype", "index_dtype"),
    [
        pytest.param(4, 128, 64, torch.bfloat16, torch.int32, id="128-bf16"),
        pytest.param(16, 128, 128, torch.float16, torch.int32, id="128-fp16-large-group"),
        pytest.param(1, 16, 16, torch.float16, torch.int32, id="16-fp16-no-group"),
        pytest.param(2, 100, 64, torch.bfloat16, torch.int32, id="100-bf16-misaligned-for-tma"),
        pytest.param(3, 256, 64, torch.bfloat16, torch.int32, id="256-bf16-odd-group"),
        pytest.param(1, 128, 64, torch.float32, torch.int64, id="128-fp32-no-group"),
        pytest.param(4, 256, 16, torch.float32, torch.int32, id="256-fp32"),
    ],
)
def test_selection(group, size, block_size, dtype, index_dtype):
    key_heads, tokens, entries = 4, 8192, 16
    q = torch.empty(1, group * key_heads, tokens, size, dtype=dtype)
    k, v = torch.empty(2, 1, key_heads, tokens, size, dtype=dtype)
    lists = torch.empty(1, key_heads, tokens, entries, dtype=index_dtype)
    nsa_selection_forward(q, k, v, lists, block_size, return_lse=True)


@pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])
def test_decoding_with_split_lists(packed):
    q = torch.empty(1, 64, 2, 128, dtype=torch.bfloat16)
    k, v = torch.empty(2, 1, 4, 8192, 128, dtype=torch.bfloat16)
    lists = torch.empty(1, 4, 2, 16, dtype=torch.int32)
    offsets = torch.empty(3, dtype=torch.int32) if packed else None
    nsa_selection_forward(q, k, v, lists, 64, return_lse=packed, cu_seqlens=offsets, cu_seqlens_k=offsets)
