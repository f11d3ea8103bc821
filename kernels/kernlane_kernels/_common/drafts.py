"""Verifying drafts: a buffer takes a state for each of them, and they may form a tree."""

from typing import NamedTuple, Self

import torch

from .checks import FLOATS, INDICES, check_pool_rows, check_tensor, check_writable
from .data_checks import check_longest, check_slots
from .views import SlotTable


class Batch(NamedTuple):
    """The requests whose drafts are verified."""

    device: torch.device
    requests: int
    tokens: int  # of each request, or of all when they are packed
    offsets: torch.Tensor | None
    offsets_name: str

    def check_room(self, name: str, tensor: torch.Tensor, validate_data: bool) -> None:
        """The tensor's second axis must hold a request's drafts."""
        room = tensor.shape[1]
        if self.offsets is None and room < self.tokens:
            raise ValueError(f"{name} has room for {room} drafts; expected at least {self.tokens}")
        if self.offsets is not None and validate_data:
            check_longest(self.offsets_name, self.offsets, room, name)


class Links(NamedTuple):
    """[N, drafts]: for each draft, the place of another in the same request."""

    ptr: torch.Tensor
    request_stride: int
    draft_stride: int
    drafts: int

    @classmethod
    def of(cls, links: torch.Tensor) -> Self:
        return cls(links, links.stride(0), links.stride(1), links.shape[1])

    @classmethod
    def checked(cls, name: str, links: torch.Tensor, batch: Batch, validate_data: bool) -> Self:
        check_tensor(name, links, batch.device, INDICES, (batch.requests, "drafts"))
        batch.check_room(name, links, validate_data)
        return cls.of(links)


def checked_draft_rows(
    name: str,
    buffer: torch.Tensor,
    state_shape: tuple[int, ...],
    rows: torch.Tensor | None,
    batch: Batch,
    validate_data: bool,
) -> SlotTable | None:
    """Check a buffer of [rows, drafts, *state_shape], and return each request's row in it."""
    check_tensor(name, buffer, batch.device, FLOATS, ("rows", "drafts", *state_shape))
    check_writable(name, buffer)
    batch.check_room(name, buffer, validate_data)
    if rows is None:
        check_pool_rows(name, buffer, batch.requests)
    else:
        check_tensor("draft_rows", rows, batch.device, INDICES, (batch.requests,))
        if validate_data:
            check_slots("draft_rows", rows, len(buffer), None)
    return SlotTable.of(rows, buffer, None)


def refuse_without(missing: str, **given: torch.Tensor | None) -> None:
    """These arguments would be ignored without the `missing` one."""
    for name, tensor in given.items():
        if tensor is not None:
            raise ValueError(f"{missing} is None; expected a tensor, as {name} is given")
