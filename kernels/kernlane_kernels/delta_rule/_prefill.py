"""The launches of a prefill. `docs/kernels/prefill.md` has the maths."""

from functools import partial
from typing import NamedTuple

import torch

from .._common.delta_rule.inputs import ACTIVATED, Gate, Inputs, Tokens
from .._common.delta_rule.states import StateRoute
from .._common.runtime.replay import allocate, follow_length, launch
from .._common.views import Vector
from ._kernel_prepare_gdn import prepare_gdn_kernel
from ._kernel_prepare_kda import prepare_kda_kernel
from ._kernel_scan import scan_kernel, summarize_kernel
from ._settings import PREPARE_OPTIONS, summary_registers
from ._workspace import Layout, Workspace


class ChunkSizes(NamedTuple):
    """The `SIZES` of every prefill kernel, which Triton compiles in."""

    HEADS: int
    GROUP: int  # value heads for each key head
    K: int
    CHUNK: int
    BLOCK_K: int


def prefill(
    inputs: Inputs,
    route: StateRoute,
    *,
    normalize: bool,
    gate: Gate = ACTIVATED,
    raw_beta: bool = False,
    bounded: bool = False,
    has_initial_state: torch.Tensor | None = None,
) -> torch.Tensor:
    if not inputs.requests:
        return allocate(inputs.v, inputs.v.shape, zeroed=True)
    layout = Layout.within_limit(inputs)
    layout.counts = follow_length(layout.counts, partial(Layout.at_any_length, inputs))
    out = allocate(inputs.v, (len(inputs.v), layout.counts.tokens, inputs.heads, inputs.value_size))
    workspace = layout.allocate(out)

    def run(inputs: Inputs, gate: Gate, route: StateRoute, out: torch.Tensor) -> None:
        launches = Launches(inputs, layout, workspace)
        if inputs.is_kda:
            launches.prepare_kda(gate, bool(normalize), bool(raw_beta), bounded)
        else:
            launches.prepare_gdn(bool(normalize))
        launches.scan(out, route, Vector.of(has_initial_state))

    if layout.heads == inputs.heads:  # slicing would take longer than the launches
        run(inputs, gate, route, out)
    else:
        for first in range(0, inputs.heads, layout.heads):
            heads = slice(first, first + layout.heads)
            run(inputs.only(heads), gate.only(heads), route.only(heads), out[:, :, heads])
    return out


class Launches:
    """The kernels that fill the workspace and read it."""

    def __init__(self, inputs: Inputs, layout: Layout, workspace: Workspace) -> None:
        self.inputs, self.layout = inputs, layout
        records, decays, self.maps = workspace
        self.q, self.k, self.v, self.g, self.beta = (
            Tokens.of(tensor, tiled=tensor.ndim == 4)
            for tensor in (inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta)
        )
        group = inputs.heads // inputs.key_heads
        self.shared = {  # the arguments that all four kernels take
            "records": records,
            "decays_ptr": decays,
            "offsets": Vector.of(inputs.offsets),
            "tokens": layout.counts.tokens,
            "SIZES": ChunkSizes(inputs.heads, group, inputs.key_size, layout.settings.chunk, layout.block_k),
        }
        self.for_prepare = PREPARE_OPTIONS | {
            "scale": inputs.scale,
            "requests": inputs.requests,
            "STEP_K": min(layout.settings.prepare_keys, layout.block_k),
            "STAGES": layout.settings.prepare_stages,
        }

    def prepare_kda(self, gate: Gate, normalize: bool, raw_beta: bool, bounded: bool) -> None:
        launch(
            prepare_kda_kernel,
            self.layout.counts.prepare_programs,
            *(self.q, self.k, self.g, self.beta, *gate),
            NORMALIZE=normalize,
            RAW_BETA=raw_beta,
            BOUNDED=bounded,
            **self.shared,
            **self.for_prepare,
        )

    def prepare_gdn(self, normalize: bool) -> None:
        launch(
            prepare_gdn_kernel,
            self.layout.counts.prepare_programs,
            *(self.q, self.k, self.g, self.beta),
            NORMALIZE=normalize,
            **self.shared,
            **self.for_prepare,
        )

    def scan(self, out: torch.Tensor, route: StateRoute, has_state: Vector | None) -> None:
        inputs, counts, settings = self.inputs, self.layout.counts, self.layout.settings
        q, k = (None, None) if inputs.is_kda else (self.q, self.k)
        for_walk = self.shared | {
            "maps_ptr": self.maps,
            "initial": route.initial,
            "table": route.table,
            "has_state": has_state,
            "segments": counts.segments,
            "V": inputs.value_size,
            "BLOCK_V": settings.scan_values,
            "STAGES": settings.scan_stages,
        }
        if self.maps is not None:
            registers = summary_registers(inputs.device)
            launch(summarize_kernel, counts.summary_programs, k, self.v, **for_walk, maxnreg=registers)
        launch(
            scan_kernel,
            counts.scan_programs,
            *(q, k, self.v, Tokens.of(out, tiled=True)),
            final=route.final,
            requests=inputs.requests,
            IN_PLACE=route.in_place,
            **for_walk,
        )
