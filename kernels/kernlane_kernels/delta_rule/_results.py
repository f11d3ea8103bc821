"""What the delta-rule operators return, for `torch.compile` to trace with.

The arguments are not checked yet. Sizes are sliced, not indexed, so that a wrong rank gets as far as the
operator and its error.
"""

import math

import torch

from .._common.runtime.compiling import Arguments


def output(call: Arguments) -> torch.Tensor:
    v: torch.Tensor = call["v"]
    out: torch.Tensor | None = call.get("out")
    return v.new_empty(v.shape) if out is None else out


def output_and_state(call: Arguments) -> tuple[torch.Tensor, torch.Tensor | None]:
    if call.get("ssm_state_indices") is not None:
        return output(call), call["initial_state"]
    if not call["output_final_state"]:
        return output(call), None
    return output(call), _states(call, _requests(call), call["state_v_first"])


def gdn_decode(call: Arguments) -> tuple[torch.Tensor, torch.Tensor | None]:
    return output_and_state(call) if call["draft_states"] is None else (output(call), call["draft_states"])


def kda_decode(call: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    out, pool = output(call), call["initial_state"]
    for name in ("draft_states", "final_state"):
        if call[name] is not None:
            return out, call[name]
    if call["inplace_final_state"]:
        return out, _states(call, _requests(call), True) if pool is None else pool
    rows = math.prod(call["q"].shape[:2])
    return out, _states(call, rows, True, torch.float32 if pool is None else pool.dtype)


def _requests(call: Arguments) -> int:
    offsets = call["cu_seqlens"]
    return math.prod(call["q"].shape[:1]) if offsets is None else offsets.numel() - 1


def _states(call: Arguments, rows: int, v_first: bool, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    v: torch.Tensor = call["v"]
    keys, values = call["q"].shape[3:], v.shape[3:]
    sizes = (*values, *keys) if v_first else (*keys, *values)
    return v.new_empty((rows, *v.shape[2:3], *sizes), dtype=dtype)
