"""What it means for a call's result to be right."""

import pytest
import torch

import kernlane_kernels
import kernlane_refs
from kernlane import assert_matches

needs_gpu = pytest.mark.requires(gpu=True)
# An answer worked out by hand binds the references as much as the kernels.
in_both_packages = pytest.mark.parametrize(
    "package", [kernlane_kernels, kernlane_refs], ids=["kernel", "ref"]
)

# A state gathers the rounding of hundreds of tokens, and a chunked kernel exponentiates sums of up to 80,
# which fp32 rounds by 5e-6. TF32 would be off by 5e-4.
_DELTA_RULE_FP32 = 5e-5


def assert_right(call, result=None):
    """The result matches the float64 reference, and is exact wherever the reference does nothing."""
    (output, state), expected = result or call.run(), call.expected()
    assert output.dtype == _values(call).dtype
    assert_output_matches(call, output, expected.output)
    assert not output[(expected.output == 0).flatten(1).all(1)].any(), "padded rows must be zero"

    pool, written = call["pool"], slice(None)
    if pool is not None and pool.shape == expected.state.shape:
        written = (expected.state != pool).flatten(1).any(1)
        assert torch.equal(state[~written], pool[~written]), "other slots must keep their contents"
    assert state.shape == expected.state.shape
    assert_state_matches(call, state[written], expected.state[written])


def assert_output_matches(call, output, expected):
    # With a table, each token starts from a state that was rounded to the pool's dtype.
    rounded = call["slots"] is not None and call["slots"].ndim == 2 and call["pool"].dtype != torch.float32
    precision = _coarser(_values(call).dtype, call["pool"].dtype) if rounded else _values(call).dtype
    assert_matches(output, expected, name="output", **_bounds(call, precision, expected))


def assert_state_matches(call, state, expected):
    # Only chunked kernels multiply in the activations' dtype. The others accumulate in fp32 throughout.
    chunked = call.operator.family != "conv" and not call.operator.decodes
    precision = _coarser(_values(call).dtype, state.dtype) if chunked else state.dtype
    assert_matches(state, expected, name="state", **_bounds(call, precision, expected))


def assert_same_bits(result, other):
    assert torch.equal(result.output, other.output), "the outputs differ"
    assert torch.equal(result.state, other.state), "the states differ"


def assert_repeatable(call, runs):
    first = call.run()
    assert_right(call, first)
    for _ in range(runs - 1):
        assert_same_bits(call.run(), first)


def _coarser(*dtypes):
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _values(call):
    return call["x" if call.operator.family == "conv" else "v"]


def _bounds(call, precision, expected):
    if call.operator.family != "conv" and precision == torch.float32:
        peak = expected.abs().max().item()
        return {"rtol": _DELTA_RULE_FP32, "atol": _DELTA_RULE_FP32 * peak, "norm": _DELTA_RULE_FP32}
    return {"precision": precision}
