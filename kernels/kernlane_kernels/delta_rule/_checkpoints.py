"""The states from inside a prefill that a caller asks for, checked and in the form that the scan takes."""

from typing import NamedTuple, Self

import torch

from .._common.checks import FLOATS, INDICES, check_tensor, check_writable
from .._common.delta_rule.inputs import Inputs
from .._common.delta_rule.states import States, state_shape
from .._common.hardware import ceil_div
from .._common.views import Vector
from ._device_checkpoints import GRID

WRITTEN = ("checkpoint_state", "chunk_states")


class Checkpoints(NamedTuple):
    one: States | None = None  # a row for each request
    places: Vector | None = None  # where each request's is taken
    in_tokens: bool = False  # or in steps of the grid
    every: States | None = None

    def only(self, heads: slice) -> Self:
        one, every = (s and s._replace(ptr=s.ptr[:, heads]) for s in (self.one, self.every))
        return self._replace(one=one, every=every)

    def arguments(self) -> dict[str, object]:
        """Under the names that the kernels give them."""
        return {
            "checkpoints": self.one,
            "checkpoint_places": self.places,
            "chunk_states": self.every,
            "chunk_state_rows": len(self.every.ptr) if self.every else 0,
            "PLACES_IN_TOKENS": self.one is not None and self.in_tokens,
        }


NO_CHECKPOINTS = Checkpoints()


def checked_checkpoints(
    inputs: Inputs,
    state: torch.Tensor | None,
    offsets: torch.Tensor | None,
    chunks: torch.Tensor | None,
    chunk_states: torch.Tensor | None,
    v_first: bool,
    validate_data: bool,
) -> Checkpoints:
    def states(name: str, tensor: torch.Tensor | None, rows: int | str) -> States | None:
        if tensor is None:
            return None
        check_tensor(name, tensor, inputs.device, FLOATS, (rows, *state_shape(inputs, v_first)))
        check_writable(name, tensor)
        return States.of(tensor, v_first)

    if (offsets is not None) + (chunks is not None) != (state is not None):
        raise ValueError(
            "checkpoint_state goes with exactly one of checkpoint_offsets and checkpoint_chunks; "
            "expected such a pair, or none of the three"
        )
    name, places = ("checkpoint_offsets", offsets) if chunks is None else ("checkpoint_chunks", chunks)
    if places is not None:
        check_tensor(name, places, inputs.device, INDICES, (inputs.requests,))
    one, every = states(WRITTEN[0], state, inputs.requests), states(WRITTEN[1], chunk_states, "chunks")
    if validate_data and chunk_states is not None and len(chunk_states) < (needed := _count_chunks(inputs)):
        raise ValueError(
            f"chunk_states has {len(chunk_states)} rows; expected one for each of {needed} chunks"
        )
    return Checkpoints(one, Vector.of(places), chunks is None, every)


def _count_chunks(inputs: Inputs) -> int:
    lengths = [inputs.tokens] * inputs.requests if inputs.offsets is None else inputs.offsets.diff().tolist()
    return sum(ceil_div(length, GRID.value) for length in lengths)
