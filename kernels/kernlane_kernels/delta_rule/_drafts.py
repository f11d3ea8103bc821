"""The arguments with which decode verifies drafts, leaving their states in a buffer of their own."""

from typing import NamedTuple

import torch
import triton.language as tl

from .._common.delta_rule.inputs import Inputs
from .._common.delta_rule.states import StateRoute, state_shape
from .._common.drafts import Batch, Links, checked_draft_rows, refuse_without
from .._common.views import SlotTable, constant


class DraftStates(NamedTuple):
    """As `States`, with an axis for the drafts after the first."""

    ptr: torch.Tensor
    slot_stride: int
    draft_stride: int
    head_stride: int
    value_stride: tl.constexpr
    key_stride: tl.constexpr
    drafts: int


class Drafts(NamedTuple):
    states: DraftStates | None = None  # None: the call verifies nothing
    rows: SlotTable | None = None
    parents: Links | None = None  # None: a chain


def checked_drafts(
    inputs: Inputs,
    route: StateRoute,
    states: torch.Tensor | None,
    rows: torch.Tensor | None,
    parents: torch.Tensor | None,
    *,
    v_first: bool,
    validate_data: bool,
) -> Drafts:
    if states is None:
        refuse_without("draft_states", draft_rows=rows, draft_parents=parents)
        return Drafts()
    if route.has_columns:
        raise ValueError("ssm_state_indices is a table; expected a list, as draft_states is given")
    batch = Batch(inputs.device, inputs.requests, inputs.tokens, inputs.offsets, inputs.offsets_name)
    table = checked_draft_rows(
        "draft_states", states, state_shape(inputs, v_first), rows, batch, validate_data
    )
    row, draft, head, outer, inner = states.stride()
    value, key = (outer, inner) if v_first else (inner, outer)
    view = DraftStates(states, row, draft, head, constant(value), constant(key), states.shape[1])
    if parents is None:
        return Drafts(view, table)
    links = Links.checked("draft_parents", parents, batch, validate_data)
    if validate_data:
        _check_order(inputs, route, parents)
    return Drafts(view, table, links)


def _check_order(inputs: Inputs, route: StateRoute, parents: torch.Tensor) -> None:
    """Entries that no draft uses may hold anything."""
    lengths = [inputs.tokens] * inputs.requests if inputs.offsets is None else inputs.offsets.diff().tolist()
    for request, (row, length) in enumerate(zip(parents.tolist(), lengths, strict=True)):
        if route.table and ((slot := route.table.ptr[request]) < 0 or slot == route.table.null_slot):
            continue
        for draft, parent in enumerate(row[1:length], start=1):
            if not 0 <= parent < draft:
                raise ValueError(
                    f"draft_parents gives draft {draft} of request {request} the parent {parent}; "
                    "expected an earlier draft"
                )
