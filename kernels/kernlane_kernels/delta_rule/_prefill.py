"""The launches of a prefill. `docs/kernels/prefill.md` has the maths."""

from functools import partial
from typing import NamedTuple

import torch

from .._common.delta_rule.inputs import Gate, Inputs, Tokens
from .._common.delta_rule.states import StateRoute
from .._common.runtime.replay import allocate, follow_length, launch
from .._common.views import Vector
from ._checkpoints import NO_CHECKPOINTS, Checkpoints
from ._kernel_prepare_gdn import prepare_gdn_kernel
from ._kernel_prepare_kda import prepare_kda_kernel
from ._kernel_scan import scan_kernel, summarize_kernel
from ._settings import GDN, PREPARE_OPTIONS, three_warps_cap
from ._workspace import Layout, Workspace


class ChunkSizes(NamedTuple):
    """The `SIZES` of every prefill kernel, which Triton compiles in."""

    HEADS: int
    GROUP: int  # value heads for each key head
    K: int
    CHUNK: int
    BLOCK_K: int


class Rule(NamedTuple):
    """How a call's tokens are to be read, and multiplied."""

    normalize: bool
    gate: Gate
    raw_beta: bool
    batch_invariant: bool
    bounded: bool = False


def prefill(
    inputs: Inputs,
    route: StateRoute,
    rule: Rule,
    checkpoints: Checkpoints = NO_CHECKPOINTS,
    *,
    has_initial_state: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    if not inputs.requests:
        return allocate(inputs.v, inputs.v.shape, zeroed=True) if out is None else out.zero_()
    layout = Layout.within_limit(inputs, rule.batch_invariant)
    layout.counts = follow_length(layout.counts, partial(Layout.at_any_length, inputs, rule.batch_invariant))
    if out is None:
        out = allocate(inputs.v, (len(inputs.v), layout.counts.tokens, inputs.heads, inputs.value_size))
    workspace = layout.allocate(out)

    def run(
        inputs: Inputs, rule: Rule, route: StateRoute, checkpoints: Checkpoints, out: torch.Tensor
    ) -> None:
        launches = Launches(inputs, layout, workspace)
        launches.prepare(rule)
        launches.scan(out, route, Vector.of(has_initial_state), checkpoints)

    if layout.heads == inputs.heads:  # slicing would take longer than the launches
        run(inputs, rule, route, checkpoints, out)
    else:
        for first in range(0, inputs.heads, layout.heads):
            heads = slice(first, first + layout.heads)
            own_rule = rule._replace(gate=rule.gate.only(heads))
            run(inputs.only(heads), own_rule, route.only(heads), checkpoints.only(heads), out[:, :, heads])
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

    def prepare(self, rule: Rule) -> None:
        inputs, layout = self.inputs, self.layout
        launch(
            prepare_kda_kernel if inputs.is_kda else prepare_gdn_kernel,
            layout.counts.prepare_programs,
            *(self.q, self.k, self.g, self.beta, *rule.gate),
            scale=inputs.scale,
            requests=inputs.requests,
            NORMALIZE=bool(rule.normalize),
            RAW_BETA=bool(rule.raw_beta),
            STEP_K=min(layout.settings.prepare_keys, layout.block_k),
            STAGES=layout.settings.prepare_stages,
            maxnreg=three_warps_cap(inputs.device) if layout.settings is GDN else None,
            **({"BOUNDED": rule.bounded} if inputs.is_kda else {}),
            **self.shared,
            **PREPARE_OPTIONS,
        )

    def scan(
        self, out: torch.Tensor, route: StateRoute, has_state: Vector | None, checkpoints: Checkpoints
    ) -> None:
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
            registers = three_warps_cap(inputs.device)
            launch(summarize_kernel, counts.summary_programs, k, self.v, **for_walk, maxnreg=registers)
        launch(
            scan_kernel,
            counts.scan_programs,
            *(q, k, self.v, Tokens.of(out, tiled=True)),
            final=route.final,
            checkpoints=checkpoints.one,
            checkpoint_places=checkpoints.places,
            chunk_states=checkpoints.every,
            chunk_state_rows=len(checkpoints.every.ptr) if checkpoints.every else 0,
            PLACES_IN_TOKENS=checkpoints.one is not None and checkpoints.in_tokens,
            requests=inputs.requests,
            IN_PLACE=route.in_place,
            **for_walk,
        )
