"""A decode step: the constants of its kernel, the states that it keeps, and the room for speculation."""

from typing import Literal, NamedTuple, Self

import torch

from ..checks import INDICES, check_tensor
from ..data_checks import check_longest, check_range
from ..hardware import next_power_of_2
from .inputs import Inputs
from .states import StateRoute, pooled_route

Keep = Literal[
    "nothing",
    "slot",  # the last state, back in the slot that it started from
    "copy",  # the last state, in a new tensor
    "table",  # the state after each token, in that token's column of the slot table
    "history",  # the state after each token, in a new tensor
    "drafts",  # the state after each token, in the request's row of the caller's buffer
]


class StepSizes(NamedTuple):
    """A kernel's `SIZES`, which Triton compiles in."""

    KEY_HEADS: int
    HEADS: int
    GROUP: int  # value heads for each key head
    K: int
    V: int
    BLOCK_K: int
    BLOCK_V: int  # rows of a state that a program holds at once

    @classmethod
    def of(cls, inputs: Inputs, block_v: int) -> Self:
        heads = inputs.key_heads, inputs.heads, inputs.heads // inputs.key_heads
        return cls(*heads, inputs.key_size, inputs.value_size, next_power_of_2(inputs.key_size), block_v)


class StepRule(NamedTuple):
    """A kernel's `RULE`: the variant of the delta rule that Triton compiles."""

    CHANNEL_GATE: bool  # KDA, rather than Gated DeltaNet
    NORMALIZE: bool
    RAW_BETA: bool
    KEEP: Keep
    SPECULATIVE: bool  # a later step may go on from any token's stored state

    @classmethod
    def of(cls, inputs: Inputs, route: StateRoute, keep: Keep, *, normalize: bool, raw_beta: bool) -> Self:
        speculative = route.has_columns or keep == "drafts"
        return cls(inputs.is_kda, bool(normalize), bool(raw_beta), keep, speculative)


def decode_route(
    inputs: Inputs,
    pool: torch.Tensor | None,
    indices: torch.Tensor | None,
    null_block_id: int | None,
    v_first: bool,
    validate_data: bool,
) -> StateRoute:
    names = ("initial_state", "ssm_state_indices")
    return pooled_route(
        inputs,
        names,
        pool,
        indices,
        null_block_id,
        v_first=v_first,
        validate_data=validate_data,
        allow_table=True,
    )


def what_to_keep(route: StateRoute) -> Keep:
    if not route.in_place:
        return "nothing" if route.final is None else "copy"
    return "table" if route.has_columns else "slot"


def check_speculation(
    inputs: Inputs, route: StateRoute, keep: Keep, accepted: torch.Tensor | None, validate_data: bool
) -> None:
    if route.table is None:
        if accepted is not None:
            raise ValueError("num_accepted_tokens is given; expected ssm_state_indices to roll back in")
        return
    columns = route.table.columns
    needed = max(inputs.tokens, 1) if keep == "table" and inputs.offsets is None else 1
    if columns < needed:
        raise ValueError(f"ssm_state_indices has {columns} columns; expected at least {needed}, one a token")
    if accepted is not None:
        check_tensor("num_accepted_tokens", accepted, inputs.device, INDICES, (inputs.requests,))
        if validate_data:
            check_range("num_accepted_tokens", accepted, 1, columns)
    if validate_data and keep == "table" and inputs.offsets is not None:
        check_longest("cu_seqlens", inputs.offsets, columns, "ssm_state_indices")
