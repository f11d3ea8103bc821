"""Which calls the fused prefill takes, and its launch settings, tuned on an H100."""

import math
from typing import NamedTuple

import torch

from ..._common.delta_rule.inputs import Inputs
from ..._common.hardware import has_hopper_gluon, multiprocessors


class Team(NamedTuple):
    """How a program's warps and shared memory are shared out."""

    BLOCK_V: int  # state rows; each 64 take a group of four warps
    PRODUCERS: int  # groups of four warps
    STAGES: int  # spans in the ring
    EARLY: int  # 1 if a producer starts to copy its next span before it prepares this one
    PREFETCH: int  # how many spans ahead it asks L2 for
    REGISTERS: int  # of each producer thread


class Counts(NamedTuple):
    """All that the launch takes which depends on the length."""

    tokens: int


KDA_NARROW, KDA_WIDE = Team(64, 1, 3, 1, 0, 232), Team(128, 1, 3, 0, 2, 184)
GDN_NARROW, GDN_WIDE = Team(64, 2, 4, 1, 0, 168), Team(128, 1, 3, 1, 0, 168)
SHORTEST_MEAN_LENGTH = 128  # below it, filling the ring takes longer than the workspace costs


def choose_team(inputs: Inputs, bounded: bool, batch_invariant: bool) -> Team | None:
    """None if the fused kernel cannot take the call, or would be slower."""
    if not (can_take(inputs, bounded) and _pays(inputs, batch_invariant)):
        return None
    if inputs.value_size % 128 == 0 and _wide_pays(inputs):
        return KDA_WIDE if inputs.is_kda else GDN_WIDE
    return KDA_NARROW if inputs.is_kda else GDN_NARROW


def can_take(inputs: Inputs, bounded: bool) -> bool:
    return (
        inputs.q.dtype == inputs.k.dtype == inputs.v.dtype == torch.bfloat16
        and inputs.key_size == 128
        and inputs.value_size % 64 == 0
        and (bounded or not inputs.is_kda)
        and has_hopper_gluon(inputs.device)
    )


def _pays(inputs: Inputs, batch_invariant: bool) -> bool:
    """A program walks its sequence alone, so there must be enough of them to keep most SMs busy."""
    if batch_invariant:  # The two ways round differently, so the batch must have no say.
        side_by_side = 1.0
    elif inputs.rows < SHORTEST_MEAN_LENGTH * inputs.requests:
        return False
    else:  # Packed lengths are uneven, so the longest runs on after most have ended.
        side_by_side = inputs.requests if inputs.offsets is None else inputs.requests**0.5
    return side_by_side * inputs.heads * inputs.value_size / 64 >= 0.65 * multiprocessors(inputs.device)


def _wide_pays(inputs: Inputs) -> bool:
    """A wide program does the work of two narrow ones in 1.5 times the time of one."""
    waves = inputs.requests * inputs.heads * inputs.value_size / 128 / multiprocessors(inputs.device)
    if inputs.offsets is None or inputs.requests == 1:
        return 1.5 * math.ceil(waves) < math.ceil(2 * waves)
    return waves >= 1.5  # Uneven lengths need more than a wave to even out.
