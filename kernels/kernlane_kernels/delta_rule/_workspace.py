"""The memory between a prefill's launches, and how many heads share it at a time."""

import math
from typing import NamedTuple, Self

import torch
import triton.language as tl

from .._common.delta_rule.inputs import Inputs
from .._common.hardware import ceil_div, next_power_of_2
from .._common.runtime.replay import allocate
from .._common.views import constant
from ._settings import chunk_settings, count_segments

MOST_PER_INPUT_BYTE = 1.25
ALWAYS_ALLOWED_BYTES = 64 << 20  # below this, further launches would cost more than the memory


class Records(NamedTuple):
    """Laid out in `_device_records.py`."""

    ptr: torch.Tensor
    width: tl.constexpr  # numbers for each token and head


class Workspace(NamedTuple):
    records: Records
    # A chunk's decay of each key for KDA. For GDN, the four rows of `_device_records.py`.
    decays: torch.Tensor
    maps: torch.Tensor | None  # of the segments, if there are any


class Layout:
    """The sizes of a prefill that takes `heads` value heads at a time."""

    def __init__(self, inputs: Inputs, heads: int) -> None:
        self.heads = heads
        self.dtype = _operand_dtype(inputs)
        self.block_k = next_power_of_2(inputs.key_size)
        self.settings = chunk_settings(inputs.is_kda, self.block_k, self.dtype.itemsize)
        chunk, block_v = self.settings.chunk, self.settings.scan_values
        numbers = inputs.rows // chunk + inputs.requests
        packed = inputs.offsets is not None
        self.chunks = numbers if packed else inputs.requests * ceil_div(inputs.tokens, chunk)
        self.value_blocks = ceil_div(inputs.value_size, block_v)
        self.map_blocks = self.value_blocks + ceil_div(self.block_k, block_v)
        states, mean_length = inputs.requests * heads, inputs.rows // inputs.requests
        self.segments = count_segments(self.settings, inputs.device, states * self.value_blocks, mean_length)

        width = 2 * chunk + (3 * inputs.key_size if inputs.is_kda else 0)
        self._records = (inputs.rows * heads, width)
        self._decays = (numbers, heads, self.block_k if inputs.is_kda else 4 * chunk)
        self._maps = (
            states if self.segments > 1 else 0,
            self.segments,
            self.map_blocks * block_v,
            self.block_k,
        )

    @classmethod
    def within_limit(cls, inputs: Inputs) -> Self:
        """All heads at once, unless grouping or widened operands make that much larger than the inputs."""
        input_bytes = inputs.q.nbytes + inputs.k.nbytes + inputs.v.nbytes + inputs.g.nbytes
        limit = max(MOST_PER_INPUT_BYTE * input_bytes, ALWAYS_ALLOWED_BYTES)
        group = inputs.heads // inputs.key_heads
        for heads in range(inputs.heads, 1, -1):
            divides_evenly = inputs.heads % heads == 0 and (heads % group == 0 or group % heads == 0)
            if divides_evenly and (layout := cls(inputs, heads))._bytes() <= limit:
                return layout
        return cls(inputs, 1)

    def _bytes(self) -> int:
        return math.prod(self._records) * self.dtype.itemsize + 4 * (
            math.prod(self._decays) + math.prod(self._maps)
        )

    def allocate(self, like: torch.Tensor) -> Workspace:
        return Workspace(
            Records(allocate(like, self._records, self.dtype), constant(self._records[1])),
            allocate(like, self._decays, torch.float32),
            allocate(like, self._maps, torch.float32) if self.segments > 1 else None,
        )


def _operand_dtype(inputs: Inputs) -> torch.dtype:
    # The narrowest keys overlap so much that the solve would magnify 16-bit rounding to over 1%.
    if inputs.q.dtype == inputs.k.dtype == inputs.v.dtype and inputs.key_size > 16:
        return inputs.v.dtype
    return torch.float32
