"""The launches of a prefill. `docs/kernels/prefill.md` has the maths."""

import torch

from .._common.delta_rule.inputs import ACTIVATED, Gate, Inputs, Tokens
from .._common.delta_rule.states import StateRoute
from .._common.runtime.replay import allocate, launch
from .._common.views import Vector
from ._kernel_prepare_gdn import prepare_gdn_kernel
from ._kernel_prepare_kda import prepare_kda_kernel
from ._kernel_scan import scan_kernel, summarize_kernel
from ._settings import PREPARE_OPTIONS, summary_registers
from ._workspace import Layout, Workspace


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
    out = allocate(inputs.v, inputs.v.shape, zeroed=not inputs.requests)
    if not inputs.requests:
        return out
    layout = Layout.within_limit(inputs)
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
        self.records, self.decays, self.maps = workspace
        self.q, self.k, self.v, self.g, self.beta = (
            Tokens.of(tensor, tiled=tensor.ndim == 4)
            for tensor in (inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta)
        )
        self.offsets = Vector.of(inputs.offsets)
        self.sizes = {
            "HEADS": inputs.heads,
            "GROUP": inputs.heads // inputs.key_heads,
            "K": inputs.key_size,
            "CHUNK": layout.settings.chunk,
            "BLOCK_K": layout.block_k,
        }
        self.prepare_settings = PREPARE_OPTIONS | {
            "STEP_K": min(layout.settings.prepare_keys, layout.block_k),
            "STAGES": layout.settings.prepare_stages,
        }

    def prepare_kda(self, gate: Gate, normalize: bool, raw_beta: bool, bounded: bool) -> None:
        inputs = self.inputs
        launch(
            prepare_kda_kernel,
            self.layout.chunks * inputs.heads,
            *(self.q, self.k, self.g, self.beta, *gate, self.records, self.decays),
            *(self.offsets, inputs.scale, inputs.requests, inputs.tokens),
            **self.sizes,
            NORMALIZE=normalize,
            RAW_BETA=raw_beta,
            BOUNDED=bounded,
            **self.prepare_settings,
        )

    def prepare_gdn(self, normalize: bool) -> None:
        inputs = self.inputs
        launch(
            prepare_gdn_kernel,
            self.layout.chunks * inputs.heads,
            *(self.q, self.k, self.g, self.beta, self.records, self.decays),
            *(self.offsets, inputs.scale, inputs.requests, inputs.tokens),
            **self.sizes,
            NORMALIZE=normalize,
            **self.prepare_settings,
        )

    def scan(self, out: torch.Tensor, route: StateRoute, has_state: Vector | None) -> None:
        inputs, layout, settings = self.inputs, self.layout, self.layout.settings
        pieces = inputs.requests * inputs.heads * layout.segments
        q, k = (None, None) if inputs.is_kda else (self.q, self.k)
        workspace = self.records, self.decays, self.maps
        sizes = self.sizes | {
            "V": inputs.value_size,
            "BLOCK_V": settings.scan_values,
            "STAGES": settings.scan_stages,
        }
        if self.maps is not None:
            launch(
                summarize_kernel,
                pieces * layout.map_blocks,
                *(k, self.v, *workspace, route.initial, route.table, has_state),
                *(self.offsets, inputs.tokens, layout.segments),
                **sizes,
                maxnreg=summary_registers(inputs.device),
            )
        launch(
            scan_kernel,
            pieces * layout.value_blocks,
            *(q, k, self.v, Tokens.of(out, tiled=True), *workspace, *route, has_state),
            *(self.offsets, inputs.requests, inputs.tokens, layout.segments),
            **sizes,
            IN_PLACE=route.in_place,
        )
