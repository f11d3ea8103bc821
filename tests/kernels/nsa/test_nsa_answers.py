"""NSA inputs whose answers are known in closed form."""

import math

import pytest
import torch
from kernel_calls import DEVICE
from kernel_checks import in_both_packages
from nsa_calls import make_selection

from kernlane import assert_matches

pytestmark = in_both_packages
TOKENS, QUERY = 56, 40


def averaging(lists):
    """With q = 0 and v[t] = t, a row's output is the mean position of its keys."""
    call = make_selection(TOKENS, heads=(1, 1), size=16, block_size=16, dtype=torch.float32)
    call.q.zero_()
    call.v.copy_(torch.arange(TOKENS)[:, None])
    return call.with_lists(lists)


@pytest.mark.parametrize(
    ("lists", "mean", "keys"),
    [([-1, 0], 7.5, 16), ([0, 0, 1], 15.5, 32), ([2], 36.0, 9), ([2, 9, 0], 17.76, 25)],
    ids=str,
)
def test_a_query_averages_the_keys_it_may_see(package, lists, mean, keys):
    o, lse = averaging(lists).run(package)
    assert o[0, 0, QUERY].tolist() == pytest.approx([mean] * 16, rel=1e-6)
    assert lse[0, 0, QUERY].item() == pytest.approx(math.log(keys), rel=1e-6)


@pytest.mark.parametrize("lists", [[-1, -1], [3], [4], []], ids=["padding", "future", "past the end", "S 0"])
def test_a_query_with_no_key_gives_zero(package, lists):
    o, lse = averaging(lists).run(package)
    assert o[0, 0, QUERY].tolist() == [0] * 16
    assert lse[0, 0, QUERY].item() == -math.inf


def test_very_negative_scores_are_not_mistaken_for_a_mask(package):
    call = averaging([0, 1])
    call.q.fill_(-1024)
    call.k.fill_(1024)
    o, _ = call.run(package, scale=1 / math.log2(math.e))
    assert o[0, 0, QUERY].tolist() == pytest.approx([15.5] * 16, rel=1e-6)


def test_fp32_is_not_rounded_to_tf32(package):
    """TF32 would take 1 + 2⁻¹² for 1, in the scores and in the values."""
    call, value = averaging([0]), 1 + 2**-12
    for tensor in (call.q, call.k, call.v):
        tensor.fill_(value)
    o, lse = call.run(package)
    keys = torch.arange(1, TOKENS + 1, device=DEVICE).clamp(max=16).double()
    assert_matches(o, call.v)
    assert_matches(lse[0, 0], 16**-0.5 * 16 * value**2 + keys.log())


@pytest.mark.parametrize(("batch", "tokens"), [(0, 5), (2, 0)])
def test_empty_inputs(package, batch, tokens):
    call = make_selection(tokens, batch=batch)
    o, lse = call.run(package)
    assert (o.shape, o.dtype, lse.shape) == (call.q.shape, call.q.dtype, call.q.shape[:3])
