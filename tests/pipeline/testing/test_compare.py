"""`assert_matches` passes what is right, fails what is wrong, and refuses to check nothing."""

import math

import pytest
import torch

from kernlane.testing import compare
from kernlane.testing.compare import assert_matches, take_tolerance_used

OUTSIDE_THE_DEFAULT = {torch.bfloat16: 3e-2, torch.float16: 6e-3, torch.float32: 3e-5, torch.float64: 3e-10}


@pytest.fixture
def reference():
    return torch.linspace(1, 2, 1200, dtype=torch.float64).reshape(4, 300)


@pytest.mark.parametrize("dtype", OUTSIDE_THE_DEFAULT, ids=str)
def test_rounding_to_the_dtype_passes(reference, dtype):
    assert_matches(reference.to(dtype), reference)
    assert_matches(reference, reference.to(dtype))


@pytest.mark.parametrize(("dtype", "error"), OUTSIDE_THE_DEFAULT.items(), ids=str)
@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_defaults_follow_the_dtype_and_not_the_size_of_the_values(reference, dtype, error, size):
    with pytest.raises(AssertionError, match="does not match"):
        assert_matches((reference * size * (1 + error)).to(dtype), reference * size)


def test_precision_names_the_dtype_that_limits_accuracy(reference):
    widened = reference.bfloat16().float()
    assert_matches(widened, reference, precision=torch.bfloat16)
    with pytest.raises(AssertionError, match="does not match"):
        assert_matches(widened, reference)


def test_integers_are_exact():
    counts = torch.arange(1000)
    assert_matches(counts.int(), counts)
    with pytest.raises(AssertionError, match=r"1 of 1,000 elements"):
        assert_matches(counts.clamp(max=998), counts)


def test_one_wrong_element_fails_though_the_norm_is_fine(reference):
    actual = reference.clone()
    actual[2, 7] += 0.1
    with pytest.raises(AssertionError, match=r"1 of 1,200 elements"):
        assert_matches(actual, reference, rtol=0, atol=0.05, norm=0.5)


def test_a_small_error_everywhere_fails_by_its_norm(reference):
    with pytest.raises(AssertionError, match=r"(?s)error: 0.02 \(allowed 0.01\).* 0 of 1,200.*at \[3, 299\]"):
        assert_matches(reference * 1.02, reference, rtol=0.1, norm=0.01)


@pytest.mark.parametrize("block", [7, 1 << 22])
def test_the_message_lists_the_worst_elements_first(monkeypatch, block):
    monkeypatch.setattr(compare, "_BLOCK_ELEMENTS", block)
    reference = torch.ones(3, 5, 11).transpose(0, 2)
    actual = reference.clone()
    actual[0, 1, 0], actual[10, 4, 2], actual[6, 0, 1] = 2, 9, -3
    with pytest.raises(AssertionError) as failure:
        assert_matches(actual, reference, name="state")
    headline, _, count, *worst = str(failure.value).splitlines()
    assert headline.startswith("state ")
    assert "3 of 165 elements" in count
    assert [line.strip() for line in worst] == [
        "at [10, 4, 2]: 9, expected 1",
        "at [6, 0, 1]: -3, expected 1",
        "at [0, 1, 0]: 2, expected 1",
    ]


def test_a_large_tensor_is_never_widened_whole():
    huge = torch.ones(1).expand(3, 1 << 31)
    _, (block,) = next(compare._blocks(huge))
    assert 0 < block.nbytes <= 64 << 20


def test_scalars_are_compared():
    assert_matches(torch.tensor(2.0), torch.tensor(2.0))
    with pytest.raises(AssertionError, match=r"at \[\]: 3, expected 2"):
        assert_matches(torch.tensor(3.0), torch.tensor(2.0))


def test_shapes_never_broadcast(reference):
    with pytest.raises(AssertionError, match=r"shape \(1, 300\), expected \(4, 300\)"):
        assert_matches(reference[:1], reference[:1].expand(4, 300))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_values_that_are_not_finite_never_pass(reference, poison):
    poisoned = reference.clone()
    poisoned[1, 1] = poison
    for bounds in [{}, {"atol": math.inf}, {"norm": math.inf}, {"baseline": reference.float()}]:
        with pytest.raises(AssertionError, match=r"(?s)1 of them NaN or infinite.*at \[1, 1\]"):
            assert_matches(poisoned, reference, **bounds)
    with pytest.raises(AssertionError, match="reference holds NaN"):
        assert_matches(poisoned, poisoned)
    with pytest.raises(AssertionError, match="baseline holds NaN"):
        assert_matches(reference, reference, baseline=poisoned)


@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        (torch.zeros(3), {}),
        (torch.zeros(0, 3), {}),
        (torch.full((3,), 0.01), {"atol": 3e-2, "norm": math.inf}),
        (torch.ones(3), {"rtol": 1, "norm": 1}),
        (torch.ones(3).double(), {"baseline": torch.full((3,), 0.2)}),
    ],
    ids=["zero reference", "empty", "atol above the values", "rtol of one", "useless baseline"],
)
def test_a_check_that_zeros_would_pass_fails_even_on_the_right_answer(values, bounds):
    with pytest.raises(AssertionError, match="all-zero output would pass"):
        assert_matches(values, values, **bounds)


def test_the_norm_bound_stays_on_beside_a_loose_atol(reference):
    small = reference / 1000
    assert_matches(small, small, rtol=2e-2, atol=3e-2)
    with pytest.raises(AssertionError, match="does not match"):
        assert_matches(torch.zeros_like(small), small, rtol=2e-2, atol=3e-2)


def test_a_baseline_sets_the_band(reference):
    baseline = reference * 1.1
    assert_matches(reference * 1.14, reference, baseline=baseline)
    assert_matches(reference * 1.16, reference, baseline=baseline, band=2)
    assert_matches(reference * 1.16, reference, baseline=baseline, slack=0.02)
    for factor, bounds in [(1.16, {}), (1.14, {"norm": 0.1}), (1.14, {"rtol": 0.1}), (1.14, {"atol": 0.2})]:
        with pytest.raises(AssertionError, match="does not match"):
            assert_matches(reference * factor, reference, baseline=baseline, **bounds)


def test_misuse_is_a_value_error(reference):
    with pytest.raises(ValueError, match="float64"):
        assert_matches(reference, reference.float(), baseline=reference)
    with pytest.raises(ValueError, match="baseline has shape"):
        assert_matches(reference, reference, baseline=reference[0])
    with pytest.raises(ValueError, match="rtol is nan"):
        assert_matches(reference, reference, rtol=math.nan)
    with pytest.raises(ValueError, match="complex"):
        assert_matches(reference * 1j, reference * 1j)


def test_the_largest_share_of_a_tolerance_is_kept_until_taken(reference):
    take_tolerance_used()
    assert_matches(reference + 0.03, reference, rtol=0, atol=0.1, norm=0.5)
    assert_matches(reference, reference)
    assert take_tolerance_used() == pytest.approx(0.3)
    assert take_tolerance_used() is None
    assert_matches(reference * 1.008, reference, rtol=0.5, norm=0.01)
    assert take_tolerance_used() == pytest.approx(0.8)


def test_integers_beyond_float64_are_still_exact():
    large = torch.tensor([1, 2**53])
    assert_matches(large, large.clone())
    with pytest.raises(AssertionError, match=rf"at \[1\]: {2**53 + 1}, expected {2**53}"):
        assert_matches(torch.tensor([1, 2**53 + 1]), large)
