"""The launch of the fused prefill."""

from typing import NamedTuple

import torch

from ..._common.delta_rule.inputs import Inputs, Tokens
from ..._common.delta_rule.states import StateRoute
from ..._common.runtime.replay import launch
from ..._common.views import Vector
from .._checkpoints import Checkpoints
from .._rule import Rule
from ._kernel import fused_kernel
from ._settings import Team

LANE_REGISTERS = 512  # an SM's registers, for each of the 128 threads of a group of warps


class Settings(NamedTuple):
    """The `SETTINGS` of the fused kernel, which Triton compiles in. The last are those of a `Team`."""

    HEADS: int
    GROUP: int  # value heads for each key head
    V: int
    CHANNEL_GATE: bool
    NORMALIZE: bool
    RAW_BETA: bool
    ALIGNED: bool  # q, k and v can be copied 16 bytes at a time
    COPIES_GATE: bool  # so can KDA's gate, and it fits its place in the ring
    BLOCK_V: int
    PRODUCERS: int
    STAGES: int
    EARLY: int
    PREFETCH: int
    REGISTERS: int


def launch_fused(
    inputs: Inputs,
    team: Team,
    route: StateRoute,
    rule: Rule,
    checkpoints: Checkpoints,
    has_state: Vector | None,
    out: torch.Tensor,
) -> None:
    q, k, v, g, beta = (Tokens.of(tensor, tiled=tensor.ndim == 4) for tensor in inputs[:5])
    sizes = inputs.heads, inputs.heads // inputs.key_heads, inputs.value_size
    copies = all(map(_is_aligned, (q, k, v))), inputs.is_kda and g.ptr.dtype == q.ptr.dtype and _is_aligned(g)
    groups = team.BLOCK_V // 64 + team.PRODUCERS
    launch(
        fused_kernel,
        inputs.requests * inputs.heads * inputs.value_size // team.BLOCK_V,
        *(q, k, v, g, beta, *rule.gate, Tokens.of(out, tiled=True), route.initial, route.final),
        **checkpoints.arguments(),
        table=route.table,
        has_state=has_state,
        offsets=Vector.of(inputs.offsets),
        scale=inputs.scale,
        requests=inputs.requests,
        tokens=inputs.tokens,
        SETTINGS=Settings(*sizes, inputs.is_kda, bool(rule.normalize), bool(rule.raw_beta), *copies, *team),
        IN_PLACE=route.in_place,
        num_warps=team.BLOCK_V // 16,
        maxnreg=LANE_REGISTERS // groups // 8 * 8,
    )


def _is_aligned(tokens: Tokens) -> bool:
    """As far as Triton knows, which is whether an address or an integer is a multiple of 16."""
    steps = tokens.ptr.data_ptr(), tokens.batch_gap, tokens.ptr.stride(1), tokens.head_stride
    return tokens.channel_stride == 1 and all(step % 16 == 0 for step in steps)
