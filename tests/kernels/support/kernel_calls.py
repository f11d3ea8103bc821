"""Random calls of any operator, in one layout: tokens first, and delta-rule pools as [slots,HV,V,K]."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from kernel_operators import CONV_PREFILL, Operator

import kernlane_kernels
import kernlane_refs

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
PER_TOKEN = ("x", "q", "k", "v", "g", "beta")
# Halves the interpreter's work. A GPU keeps the default sizes, and so a variant that is already compiled.
FEW_HEADS = {} if ON_GPU else {"value_heads": 1}


@dataclass(frozen=True)
class Sizes:
    """A GPU gets the tuned head size. The interpreter runs programs one by one, so it gets few."""

    heads: int = 2 if ON_GPU else 1
    value_heads: int = 4 if ON_GPU else 2
    key_size: int = 128 if ON_GPU else 32
    value_size: int = 128 if ON_GPU else 16
    channels: int = 1040 if ON_GPU else 24
    width: int = 4
    spare_columns: int = 0


class Result(NamedTuple):
    output: torch.Tensor
    state: torch.Tensor | None


@dataclass(frozen=True)
class Call:
    operator: Operator
    inputs: dict
    batch: int = 1

    def __getitem__(self, role):
        return self.inputs[role]

    def but(self, **changes):
        return replace(self, inputs=self.inputs | changes)

    def per_token(self):
        return {role: self[role] for role in PER_TOKEN if role in self.inputs}

    def on_tokens(self, rows, lengths):
        """The same layer on a selection of its tokens, packed as sequences of these lengths."""
        tokens = {role: tensor[rows] for role, tensor in self.per_token().items()}
        return self.but(**tokens, boundaries=boundaries_of(lengths, self["boundaries"].dtype))

    def dense(self):
        """Sequences of one length, as a batch instead of packed."""
        return replace(self.but(boundaries=None), batch=len(self["boundaries"]) - 1)

    def arguments(self):
        """As the operator takes them. The tensors are views of this call's."""
        inputs = self.inputs | {role: self._to_layout(tensor) for role, tensor in self.per_token().items()}
        named = {self.operator.names.get(role, role): value for role, value in inputs.items()}
        named.pop(None, None)
        return self.operator.options | named

    def launch(self, package=kernlane_kernels, **overrides):
        """Call the operator, which may change this call's pool."""
        arguments = self.arguments() | overrides
        returned = getattr(package, self.operator.function)(**arguments)
        pool = arguments[self.operator.names["pool"]]
        output, state = returned if isinstance(returned, tuple) else (returned, pool)
        return Result(self._from_layout(output), state)

    def run(self, package=kernlane_kernels):
        """Call the operator on a copy of the pool."""
        return self.but(pool=None if self["pool"] is None else self["pool"].clone()).launch(package)

    def expected(self):
        """The reference in float64. A bf16 pool stays bf16, since its rounding is part of the result."""
        wide = {role: tensor.double() for role, tensor in self.per_token().items()}
        if self["pool"] is not None and self["pool"].dtype == torch.float32:
            wide["pool"] = self["pool"].double()
        return self.but(**wide).run(kernlane_refs)

    def _to_layout(self, tokens):
        batched = tokens.unflatten(0, (self.batch, len(tokens) // max(self.batch, 1)))
        if self.operator.family != "conv":
            return batched
        if self.operator is CONV_PREFILL:
            return tokens.T
        return tokens if self["boundaries"] is not None or len(tokens) == self.batch else batched.mT

    def _from_layout(self, output):
        if self.operator.family != "conv":
            return output.flatten(0, 1)
        if self.operator is CONV_PREFILL:
            return output.T
        return output.mT.flatten(0, 1) if output.ndim == 3 else output


def make_call(
    operator,
    lengths=None,
    *,
    slots=None,
    pool_size=None,
    dtype=torch.bfloat16,
    pool_dtype=torch.float32,
    index_dtype=torch.int32,
    **sizes,
):
    """A packed call from random states, with everything fused that can be.

    By default request n has slot N − n of N + 2, so that no slot equals its row and both ends are spare.
    """
    lengths = operator.typical_lengths if lengths is None else lengths
    requests, sizes = len(lengths), Sizes(**sizes)
    if operator.names["slots"]:
        slots = indices(range(requests, 0, -1) if slots is None else slots, index_dtype)
        pool_size = requests + 2 if pool_size is None else pool_size
    else:
        slots, pool_size = None, requests
    draw = _draw_conv if operator.family == "conv" else _draw_delta_rule
    inputs = draw(operator, sum(lengths), requests, pool_size, sizes)
    inputs |= {role: inputs[role].to(dtype) for role in PER_TOKEN if role in inputs}
    inputs |= {"pool": inputs["pool"].to(pool_dtype), "slots": slots}
    return Call(operator, inputs | {"boundaries": boundaries_of(lengths, index_dtype)})


def make_speculative_call(operator, lengths, accepted, columns, **options):
    """Each request has room for the states after `columns` tokens."""
    requests = len(lengths)
    if operator.family == "conv":
        call = make_call(operator, lengths, spare_columns=columns - 1, **options)
    else:
        table = (torch.randperm(requests * columns) + 1).view(requests, columns)
        call = make_call(operator, lengths, slots=table.tolist(), pool_size=table.numel() + 2, **options)
    return call.but(accepted=indices(accepted, call["slots"].dtype))


def indices(values, dtype=torch.int32):
    return torch.tensor(list(values), dtype=dtype, device=DEVICE)


def boundaries_of(lengths, dtype=torch.int32):
    return indices(accumulate(lengths, initial=0), dtype)


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape, device=DEVICE)


def _draw_conv(operator, tokens, requests, pool_size, sizes):
    return {
        "x": normal(tokens, sizes.channels),
        "weight": normal(sizes.channels, sizes.width),
        "bias": normal(sizes.channels),
        "pool": normal(pool_size, sizes.width - 1 + sizes.spare_columns, sizes.channels).mT,
        "has_initial_state": indices([True] * requests, torch.bool),
        "activation": "silu",
    }


def _draw_delta_rule(operator, tokens, requests, pool_size, sizes):
    """Decays are slow enough, in some channels at least, for a state to matter a whole chunk later."""
    heads, key_size = sizes.value_heads, sizes.key_size
    inputs = {
        "q": normal(tokens, sizes.heads, key_size),
        "k": normal(tokens, sizes.heads, key_size),
        "v": normal(tokens, heads, sizes.value_size),
        "pool": normal(pool_size, heads, sizes.value_size, key_size) / 4,
        "normalize": True,
    }
    if operator.family == "gdn":
        return inputs | {"g": uniform(-0.08, 0, tokens, heads), "beta": uniform(0, 1, tokens, heads)}
    return inputs | {
        "g": normal(tokens, heads, key_size),
        "beta": normal(tokens, heads),
        "raw_gate": True,
        "raw_beta": True,
        "a_log": uniform(-0.5, 0.5, heads),
        "g_bias": uniform(-8, 2, heads * key_size),
        "lower_bound": -5.0,
    }


def activated(call, g, beta):
    """The call with a log decay and a beta that need no activation. Both are broadcast, and g is fp32."""
    call = call.but(
        g=torch.as_tensor(g, dtype=torch.float32, device=DEVICE).expand(call["g"].shape).contiguous(),
        beta=torch.as_tensor(beta, device=DEVICE).to(call["beta"]).expand(call["beta"].shape).contiguous(),
    )
    if call.operator.family == "gdn":
        return call
    return call.but(raw_gate=False, raw_beta=False, a_log=None, g_bias=None)
