"""Keys and values, as the Hopper kernel's copy engine fetches them."""

from typing import Any

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def blocks_of(tensor: torch.Tensor, keys: int, block_d: int) -> Any:
    layout = NVMMASharedLayout(swizzle_byte_width=min(128, 2 * block_d), element_bitwidth=16, rank=4)
    return TensorDescriptor.from_tensor(tensor, [1, 1, keys, block_d], layout)
