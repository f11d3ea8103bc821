"""Where a delta-rule call reads its states, and where it leaves them."""

from typing import NamedTuple, Self

import torch
import triton.language as tl

from ..checks import FLOATS, INDICES, Shape, check_pool_rows, check_tensor, check_writable
from ..data_checks import check_slots
from ..runtime.replay import allocate
from ..views import SlotTable, constant
from .inputs import Inputs


class States(NamedTuple):
    """[slots, heads, V, K] or [slots, heads, K, V]: only the strides tell them apart."""

    ptr: torch.Tensor
    slot_stride: int
    head_stride: int
    # Constants, so that a tile needs one address in registers instead of one a row.
    value_stride: tl.constexpr
    key_stride: tl.constexpr

    @classmethod
    def of(cls, tensor: torch.Tensor, v_first: bool) -> Self:
        slot, head, outer, inner = tensor.stride()
        value, key = (outer, inner) if v_first else (inner, outer)
        return cls(tensor, slot, head, constant(value), constant(key))


class StateRoute(NamedTuple):
    initial: States | None  # None starts from zero
    final: States | None  # None keeps nothing
    table: SlotTable | None  # None gives request n row n

    @property
    def in_place(self) -> bool:
        return self.final is not None and self.final is self.initial

    @property
    def has_columns(self) -> bool:
        """Whether a request has a slot for each token, rather than one."""
        return self.table is not None and self.table.ptr.ndim == 2

    @property
    def result(self) -> torch.Tensor | None:
        return None if self.final is None else self.final.ptr

    def only(self, heads: slice) -> Self:
        initial, final = (s and s._replace(ptr=s.ptr[:, heads]) for s in (self.initial, self.final))
        return self._replace(initial=initial, final=initial if self.in_place else final)


def state_shape(inputs: Inputs, v_first: bool) -> tuple[int, int, int]:
    if v_first:
        return inputs.heads, inputs.value_size, inputs.key_size
    return inputs.heads, inputs.key_size, inputs.value_size


def fresh_states(
    inputs: Inputs, rows: int, v_first: bool, dtype: torch.dtype = torch.float32, zeroed: bool = False
) -> States:
    return States.of(allocate(inputs.v, (rows, *state_shape(inputs, v_first)), dtype, zeroed), v_first)


def functional_route(
    inputs: Inputs, initial_state: torch.Tensor | None, keep_final: bool, v_first: bool
) -> StateRoute:
    """One state a request, left unchanged; the final ones go to a new fp32 tensor."""
    initial = None
    if initial_state is not None:
        shape = (inputs.requests, *state_shape(inputs, v_first))
        check_tensor("initial_state", initial_state, inputs.device, FLOATS, shape)
        initial = States.of(initial_state, v_first)
    return StateRoute(initial, fresh_states(inputs, inputs.requests, v_first) if keep_final else None, None)


def pooled_route(
    inputs: Inputs,
    names: tuple[str, str],
    pool: torch.Tensor | None,
    indices: torch.Tensor | None,
    null_block_id: int | None,
    v_first: bool,
    validate_data: bool,
    *,
    allow_table: bool = False,
) -> StateRoute:
    """A pool that is updated in place, and its indices, which the caller knows by `names`."""
    pool_name, indices_name = names
    if pool is None:
        raise ValueError(f"{pool_name} is None; expected the pool that {indices_name} points into")
    check_tensor(pool_name, pool, inputs.device, FLOATS, ("slots", *state_shape(inputs, v_first)))
    check_writable(pool_name, pool)
    if indices is None:
        check_pool_rows(pool_name, pool, inputs.requests)
    else:
        shapes: list[Shape] = [(inputs.requests,)]
        if allow_table:
            shapes.append((inputs.requests, "columns"))
        check_tensor(indices_name, indices, inputs.device, INDICES, *shapes)
        if validate_data:
            check_slots(indices_name, indices, pool.shape[0], null_block_id)
    states = States.of(pool, v_first)
    return StateRoute(states, states, SlotTable.of(indices, pool, null_block_id))
