"""The options of a prefill that shape its arithmetic."""

from typing import NamedTuple

from .._common.delta_rule.inputs import Gate


class Rule(NamedTuple):
    """How a call's tokens are to be read, and multiplied."""

    normalize: bool
    gate: Gate
    raw_beta: bool
    batch_invariant: bool
    bounded: bool = False
