"""GLM-5.3-Flash: speculative decoding through the convolution and KDA equals one-token decoding."""

import sys
import timeit
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from rich import print as print_table
from rich.table import Table
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[2]))

from recipes.scorecard import DEVICE, ON_GPU, Scorecard, normal
from triton.testing import do_bench_cudagraph

import kernlane_kernels
import kernlane_refs
from kernlane import assert_matches

HEADS, HEAD_SIZE, REQUESTS = (64, 128, 4) if ON_GPU else (1, 16, 2)
PLAIN_STEPS, TOKENS = (20, 260) if ON_GPU else (2, 10)
CHANNELS, WIDTH = 3 * HEADS * HEAD_SIZE, 4
TIMED_REQUESTS = 32 if ON_GPU else REQUESTS
DRAFTS, SEEDS = (3, 7), (0, 1)


@dataclass(frozen=True)
class Layer:
    """Each token's projection holds q, k and v for the convolution, then the raw gate and the raw beta."""

    weight: Tensor
    a_log: Tensor
    g_bias: Tensor

    def convolve(
        self, package: ModuleType, projection: Tensor, pool: Tensor, **batch: Tensor | None
    ) -> Tensor:
        mixed: Tensor = package.causal_conv1d_update(
            projection[:, :CHANNELS], pool, self.weight, activation="silu", **batch
        )
        return mixed

    def kda_arguments(self, mixed: Tensor, projection: Tensor) -> dict[str, Any]:
        q, k, v = mixed.view(1, -1, 3, HEADS, HEAD_SIZE).unbind(2)
        g, beta = projection[:, CHANNELS:-HEADS].view(q.shape), projection[None, :, -HEADS:]
        gate = {"compute_gate": True, "a_log": self.a_log, "g_bias": self.g_bias, "lower_bound": -5.0}
        return {"q": q, "k": k, "v": v, "g": g, "beta": beta, "sigmoid_beta": True, **gate}


class Snapshots:
    """Each request has a slot for the state after each token of a step."""

    name = "snapshots"

    def __init__(self, requests: int, drafts: int) -> None:
        self.pool = empty_states(requests * (1 + drafts))
        self.table = torch.randperm(len(self.pool), device=DEVICE).view(requests, -1)
        self.nbytes = self.pool.nbytes

    def attend(self, **step: Any) -> Tensor:
        o, _ = kernlane_kernels.fused_recurrent_kda(
            **step, initial_state=self.pool, ssm_state_indices=self.table
        )
        return o


class Logged:
    """Each request has one slot, and a log of its latest tokens."""

    name = "log"

    def __init__(self, requests: int, drafts: int) -> None:
        self.pool, self.slots = empty_states(requests), torch.randperm(requests, device=DEVICE)
        self.log = kernlane_kernels.decode_log(self.pool)
        self.nbytes = sum(tensor.nbytes for tensor in (self.pool, *self.log))

    def attend(self, **step: Any) -> Tensor:
        return kernlane_kernels.logged_recurrent_kda(
            **step, pool=self.pool, log=self.log, ssm_state_indices=self.slots
        )


Way = type[Snapshots | Logged]
WAYS: tuple[Way, ...] = (Snapshots, Logged)


def empty_windows(drafts: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(REQUESTS, WIDTH - 1 + drafts, CHANNELS, dtype=dtype, device=DEVICE).mT


def empty_states(slots: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(slots, HEADS, HEAD_SIZE, HEAD_SIZE, dtype=dtype, device=DEVICE)


def boundaries(length: int, requests: int = REQUESTS) -> Tensor:
    return length * torch.arange(requests + 1, dtype=torch.int32, device=DEVICE)


def random_layer() -> Layer:
    return Layer(normal(CHANNELS, WIDTH) / 2, normal(HEADS) / 2, normal(HEADS * HEAD_SIZE) - 3)


def random_projections(*tokens: int) -> Tensor:
    return normal(*tokens, CHANNELS + HEADS * HEAD_SIZE + HEADS, dtype=torch.bfloat16)


def decode(layer: Layer, projections: Tensor, drafts: int, way: Way) -> tuple[Tensor, Tensor]:
    """Serve `projections` [REQUESTS,TOKENS,·] as an engine would, and keep both stages' accepted rows."""
    conv_pool, conv_slots = empty_windows(drafts), torch.randperm(REQUESTS, device=DEVICE)
    states = way(REQUESTS, drafts)
    mixed_rows = projections.new_full((REQUESTS, TOKENS, CHANNELS), torch.nan)
    output_rows = projections.new_full((REQUESTS, TOKENS, HEADS, HEAD_SIZE), torch.nan)
    done = torch.zeros(REQUESTS, dtype=torch.int32, device=DEVICE)
    accepted = torch.ones_like(done)

    while (progress := int(done.min())) < TOKENS:
        speculating = drafts > 0 and progress >= PLAIN_STEPS
        length = 1 + drafts if speculating else 1
        kept = torch.randint_like(done, 1, length + 1).minimum(TOKENS - done)
        request, offset = torch.where(torch.arange(length, device=DEVICE) < kept[:, None])
        position, row = done[request] + offset, request * length + offset

        step = 100 * random_projections(REQUESTS * length)  # Garbage.
        step[row] = projections[request, position]
        starts, counts = boundaries(length), accepted if speculating else None
        mixed = layer.convolve(
            *(kernlane_kernels, step, conv_pool),
            conv_state_indices=conv_slots,
            query_start_loc=starts,
            num_accepted_tokens=counts,
        )
        o = states.attend(**layer.kda_arguments(mixed, step), cu_seqlens=starts, num_accepted_tokens=accepted)
        mixed_rows[request, position], output_rows[request, position] = mixed[row], o[0, row]
        done, accepted = done + kept, kept
    return mixed_rows.flatten(0, 1), output_rows.flatten(0, 1)


def row_norms(rows: Tensor) -> Tensor:
    return rows.flatten(1).double().square().sum(1).sqrt()


def check_seed(card: Scorecard, seed: int) -> None:
    torch.manual_seed(seed)
    layer, projections = random_layer(), random_projections(REQUESTS, TOKENS)
    mixed, o = decode(layer, projections, 0, Snapshots)

    # Each stage's reference takes the stage's own input, so that it is charged for no other's rounding.
    wide, whole = projections.flatten(0, 1).double(), boundaries(TOKENS)
    conv_pool, kda_pool = empty_windows(0, torch.float64), empty_states(REQUESTS, torch.float64)
    exact_mixed = layer.convolve(kernlane_refs, wide, conv_pool, query_start_loc=whole)
    exact_o = kernlane_refs.fused_recurrent_kda(
        **layer.kda_arguments(mixed.double(), wide), initial_state=kda_pool, cu_seqlens=whole
    )[0][0]
    with card.row(f"seed {seed}, no drafts", "conv = float64"):
        assert_matches(mixed, exact_mixed)
    with card.row(f"seed {seed}, no drafts", "KDA = float64"):
        assert_matches(o, exact_o)

    for drafts, way in product(DRAFTS, WAYS):
        case = f"seed {seed}, {drafts} drafts, {way.name}"
        drafted_mixed, drafted_o = decode(layer, projections, drafts, way)
        with card.row(case, "conv = one-token"):
            assert_matches(drafted_mixed, mixed, rtol=0, atol=0.05)
        with card.row(case, "KDA = one-token"):
            assert_matches(drafted_o, o, rtol=0, atol=0.02 * o.abs().max().item())
        # A bound set by the largest output would let one quiet row turn to zeros.
        with card.row(case, "row norms = float64"):
            assert_matches(row_norms(drafted_o), row_norms(exact_o), rtol=0.02, atol=0, norm=0.01)


def costs() -> Table:
    """What one KDA step takes each way, with every number of accepted tokens among the requests."""
    table = Table("drafts", "way", "step (µs)", "pool (bytes)", title=f"KDA for {TIMED_REQUESTS} requests")
    for drafts, way in product(DRAFTS, WAYS):
        projection, states = random_projections(TIMED_REQUESTS * (1 + drafts)), way(TIMED_REQUESTS, drafts)
        step = partial(
            states.attend,
            **random_layer().kda_arguments(projection[:, :CHANNELS], projection),
            cu_seqlens=boundaries(1 + drafts, TIMED_REQUESTS),
            num_accepted_tokens=1 + torch.arange(TIMED_REQUESTS, device=DEVICE) % (1 + drafts),
        )
        microseconds = 1e3 * do_bench_cudagraph(step) if ON_GPU else 1e6 * timeit.timeit(step, number=1)
        table.add_row(str(drafts), way.name, f"{microseconds:,.0f}", f"{states.nbytes:,}")
    return table


def main() -> int:
    card = Scorecard("GLM-5.3-Flash speculative decode")
    for seed in SEEDS:
        check_seed(card, seed)
    print_table(costs())
    return card.report()


if __name__ == "__main__":
    sys.exit(main())
