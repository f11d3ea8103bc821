"""Every operator of the package, with a way to call it. A row here puts it under the tests of `promises/`."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from conv_kda_calls import make_step
from kernel_calls import FEW_HEADS, make_call
from kernel_operators import OPERATORS
from logged_calls import GDN, KDA, make_flush, make_logged_step
from nsa_calls import make_selection
from torch.utils._pytree import tree_map_only
from vdn_calls import make_frames

import kernlane_kernels
from kernlane_kernels._common.runtime import replay


@dataclass(frozen=True)
class Row:
    name: str
    draw: Callable[[int], dict]
    """Random arguments, by name, for a length: the size that changes from call to call, such as tokens."""

    @property
    def function(self):
        return getattr(kernlane_kernels, self.name)

    def outcome(self, arguments):
        """What a call returns, and its tensors as it leaves them."""
        return self.function(**arguments), tensors_in(arguments)

    def plain_outcome(self, arguments):
        """The same, on copies and with no replay. Each family's own tests compare this with the reference."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(replay, "ENABLED", False)
            return self.outcome(copied(arguments))


def _packed(operator):
    return Row(operator.function, lambda length: make_call(operator, [length], **FEW_HEADS).arguments())


def _logged(rule):
    def draw(length):
        return make_logged_step(rule, [1 + length % 8] * (1 + length // 8), **FEW_HEADS)

    return Row(rule, draw)


def _scaled_frames(length):
    return make_frames(length)._asdict() | {"rule": "vdn_scaled", "tokens_per_frame": length, "fused": True}


TABLE = [
    *map(_packed, OPERATORS),
    Row("fused_conv_recurrent_kda", lambda length: make_step([length] * (1 + (length - 1) % 3))),
    *map(_logged, (KDA, GDN)),
    Row("flush_decode_log", lambda length: make_flush(length, **FEW_HEADS)),
    Row("nsa_selection_forward", lambda length: make_selection(length)._asdict() | {"return_lse": True}),
    Row("vdn_delta_factors", lambda length: make_frames(length)._asdict()),
    Row("delta_factor_apply", _scaled_frames),
]
NOT_OPERATORS = {"can_use_vdn_delta_factors", "decode_log"}  # They launch nothing.

every_operator = pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)


def tensors_in(arguments):
    """By name, with those of a decode log under its fields' names."""
    fields = arguments["log"]._asdict() if "log" in arguments else {}
    return {name: value for name, value in (arguments | fields).items() if isinstance(value, torch.Tensor)}


def copied(arguments):
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def assert_same_outcome(outcome, expected):
    torch.testing.assert_close(outcome, expected, rtol=0, atol=0)
