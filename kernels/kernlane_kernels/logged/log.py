"""The decode log: making one, checking it against its pool, and flushing it."""

from typing import NamedTuple, Self

import torch

from .._common.checks import INDICES, check_flags, check_tensor, check_writable
from .._common.delta_rule.inputs import HEAD_SIZES
from .._common.delta_rule.states import States
from .._common.hardware import launch_device, next_power_of_2
from .._common.runtime.compiling import compilable
from .._common.runtime.replay import launch, replayable
from .._common.views import SlotTable, Vector
from ._kernel import flush_kernel
from ._settings import ENTRIES, Tile, sweep_tile

__all__ = ["decode_log", "flush_decode_log"]

POOL_DTYPES = (torch.float32, torch.bfloat16)


class DecodeLog(NamedTuple):
    """The tokens that each slot has decoded since its state was last written. All zeros is an empty log.

    Entries are bf16. For an fp32 pool they have a second part, which holds what the first rounded away.
    """

    keys: torch.Tensor  # [slots, HV, parts, entries, K], not normalised
    updates: torch.Tensor  # [slots, HV, parts, entries, V]: a token adds update ⊗ key to the state
    gates: torch.Tensor  # [slots, HV, parts, entries, K or 1]: its base-2 log decay
    cursors: torch.Tensor  # [slots, HV, 2]: how many entries are settled, and how many drafts follow them


class LogSizes(NamedTuple):
    """A kernel's `SIZES`, which Triton compiles in."""

    HEADS: int
    GROUP: int  # value heads for each key head
    K: int
    V: int
    GATES: int  # of each token and head: K or 1
    PARTS: int
    BLOCK_K: int
    BLOCK_V: int
    KEYS: int
    STAGES: int
    FOLDING_KEYS: int
    FOLDING_STAGES: int

    @classmethod
    def of(cls, log: DecodeLog, tile: Tile, group: int = 1) -> Self:
        _, heads, parts, _, keys = log.keys.shape
        values, gates = log.updates.shape[4], log.gates.shape[4]
        blocks = next_power_of_2(keys), next_power_of_2(values)
        return cls(heads, group, keys, values, gates, parts, *blocks, *tile[:4])


def decode_log(pool: torch.Tensor, channel_gate: bool = True) -> DecodeLog:
    """An empty log for `pool` [slots, HV, V, K]: for KDA, or with `channel_gate` false for Gated DeltaNet.

    It is a named tuple of tensors whose first axis is the slot. Zeroing a slot's rows empties its log.
    """
    _check_pool(pool)
    check_flags(channel_gate=channel_gate)
    layouts = _layouts(pool, channel_gate)
    return DecodeLog(*(pool.new_zeros(shape, dtype=dtype) for shape, dtype in layouts))


def flush_decode_log(
    pool: torch.Tensor,
    log: DecodeLog,
    ssm_state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None = None,
    *,
    null_block_id: int | None = None,
) -> None:
    """Leave the true state of each of the slots [N] in the pool, and an empty log.

    Call it before any other operator uses a slot, and to free one. `num_accepted_tokens` [N] is how many
    tokens of each slot's last step are kept; None keeps them all.
    """
    _flush_decode_log(pool, *fields_of(log), ssm_state_indices, num_accepted_tokens, null_block_id)


@compilable(lambda call: call["pool"], writes=("pool", *DecodeLog._fields))
@replayable
def _flush_decode_log(
    pool: torch.Tensor,
    keys: torch.Tensor,
    updates: torch.Tensor,
    gates: torch.Tensor,
    cursors: torch.Tensor,
    ssm_state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None,
    null_block_id: int | None,
) -> torch.Tensor:
    _check_pool(pool)
    log = DecodeLog(keys, updates, gates, cursors)
    check_log(pool, log, channel_gate=gates.shape[-1:] != (1,))
    check_requests(pool, ssm_state_indices, num_accepted_tokens, "requests")
    table = SlotTable.of(ssm_state_indices, pool, null_block_id)
    if programs := len(ssm_state_indices) * pool.shape[1]:
        launch(
            flush_kernel,
            programs,
            States.of(pool, v_first=True),
            *map(Vector.of, log),
            table=table,
            accepted=Vector.of(num_accepted_tokens),
            SIZES=LogSizes.of(log, sweep_tile(pool, in_bf16=True, channel_gate=True)),
            enable_fp_fusion=False,
        )
    return pool


def fields_of(log: DecodeLog) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """An op, and a replayed call, take the log's tensors one by one."""
    if not isinstance(log, tuple | list) or len(log) != len(DecodeLog._fields):
        raise ValueError(f"log is {type(log).__name__}; expected the four tensors that decode_log returns")
    keys, updates, gates, cursors = log
    return keys, updates, gates, cursors


def check_log(pool: torch.Tensor, log: DecodeLog, channel_gate: bool) -> None:
    for field, tensor, (shape, dtype) in zip(log._fields, log, _layouts(pool, channel_gate), strict=True):
        name = f"log.{field}"
        try:
            check_tensor(name, tensor, pool.device, (dtype,), shape)
        except ValueError as error:
            raise ValueError(f"{error}, as from decode_log(pool, channel_gate={channel_gate})") from None
        check_writable(name, tensor)
        if not _has_contiguous_rows(tensor):
            raise ValueError(
                f"{name} has strides {list(tensor.stride())}; expected each slot to be contiguous"
            )


def check_requests(
    pool: torch.Tensor, indices: torch.Tensor, accepted: torch.Tensor | None, requests: int | str
) -> None:
    check_tensor("ssm_state_indices", indices, pool.device, INDICES, (requests,))
    if accepted is not None:
        check_tensor("num_accepted_tokens", accepted, pool.device, INDICES, tuple(indices.shape))


def _check_pool(pool: torch.Tensor) -> None:
    check_tensor("pool", pool, launch_device("pool", pool), POOL_DTYPES, ("slots", "HV", "V", "K"))
    check_writable("pool", pool)
    if not all(size in HEAD_SIZES for size in pool.shape[2:]):
        accepted = f"{HEAD_SIZES[0]} to {HEAD_SIZES[-1]}"
        raise ValueError(f"pool has shape {list(pool.shape)}; expected V and K from {accepted}")


def _layouts(pool: torch.Tensor, channel_gate: bool) -> list[tuple[tuple[int, ...], torch.dtype]]:
    slots, heads, values, keys = pool.shape
    entries = (slots, heads, 2 if pool.dtype == torch.float32 else 1, ENTRIES)
    widths = (keys, values, keys if channel_gate else 1)
    return [*(((*entries, width), torch.bfloat16) for width in widths), ((slots, heads, 2), torch.int32)]


def _has_contiguous_rows(tensor: torch.Tensor) -> bool:
    expected = 1
    for size, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
