"""Rows for logged decode. Each replays one step while the log fills and folds, so its time is a mean."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

import kernlane_kernels
import kernlane_refs

from .case import DEVICE, Case, Row, offsets_of, shuffled_slots, size_of
from .delta_inputs import assert_output_and_state, gdn_inputs, kda_gate, kda_inputs, states

LOG_ENTRIES = 16


def logged(is_kda: bool, requests: int, length: int, dtype: torch.dtype) -> Case:
    heads = 64 if is_kda else 32
    inputs = kda_inputs(requests * length, heads) if is_kda else gdn_inputs(1, requests * length, 16, heads)
    pool, slots = states(requests, heads).to(dtype), shuffled_slots(requests)
    numbers = torch.arange(requests, dtype=torch.int32, device=DEVICE)
    options: dict[str, Any] = {
        "cu_seqlens": offsets_of([length] * requests),
        "num_accepted_tokens": 1 + numbers % length if length > 1 else None,
    }
    if is_kda:
        a_log, bias = kda_gate(heads)
        options |= {"sigmoid_beta": True, "compute_gate": True, "a_log": a_log, "g_bias": bias}

    def start(package: ModuleType, pool: torch.Tensor) -> tuple[Any, partial[torch.Tensor]]:
        """A log and its step. Requests join one after another, so that they do not all fold at once."""
        rule = package.logged_recurrent_kda if is_kda else package.logged_recurrent_gated_delta_rule
        log = package.decode_log(pool, channel_gate=is_kda)
        step = partial(rule, *inputs, pool, log, **options)
        for age in range(min(requests // length, LOG_ENTRIES)):
            step(torch.where(numbers // length % LOG_ENTRIES > age, slots, -1))
        return log, partial(step, slots)

    def output_and_state(package: ModuleType) -> tuple[torch.Tensor, torch.Tensor]:
        copy = pool.clone()
        log, step = start(package, copy)
        output = step()
        package.flush_decode_log(copy, log, slots)
        return output, copy

    def check() -> None:
        actual, expected = map(output_and_state, (kernlane_kernels, kernlane_refs))
        assert_output_and_state(actual, expected, torch.bfloat16)

    return Case(start(kernlane_kernels, pool)[1], {}, check, size_of(*inputs, inputs.v, pool), mean=True)


ROWS = [
    Row(f"logged {name}{shape}", partial(logged, name == "KDA", *sizes))
    for name in ("KDA", "GDN")
    for shape, sizes in {
        ", 32 × 4": (32, 4, torch.float32),
        ", 32 × 8": (32, 8, torch.float32),
        ", 32 × 4, bf16 state": (32, 4, torch.bfloat16),
        " decode, 64 requests": (64, 1, torch.float32),
    }.items()
]
