"""The accuracy of the VDN delta factors, on the model's inputs and on hard ones."""

import math

import pytest
import torch
from kernel_calls import DEVICE, ON_GPU
from vdn_calls import (
    FACTORS,
    MATRICES,
    SIZE,
    SOLVING_RULES,
    assert_factors_match,
    assert_in_band,
    make_frames,
    with_spectrum,
)

import kernlane_refs
from kernlane import assert_matches

# Away from the model's inputs, the promise is the eager chain's accuracy class.
ACCURACY_CLASS = 3
RAMP = torch.linspace(0, 1, SIZE, dtype=torch.float64)
# The eigenvalues of I + A are the condition number to these powers.
SPECTRA = {"spread": RAMP, "one large": RAMP.floor(), "half large": RAMP.round()}


@pytest.mark.parametrize("gain", [1, 50])
@pytest.mark.parametrize(("batch", "tokens"), [((1, 1), 16), ((5, 3), 64), ((11, 7), 1008)], ids=str)
def test_the_models_inputs_stay_in_the_error_band(batch, tokens, gain):
    frames = make_frames(*(batch if ON_GPU else (1, 1)), tokens=tokens, gain=gain)
    result = frames.run()
    assert_in_band(frames, result)
    others = zip(frames.expected(), frames.run(kernlane_refs), (1e-5, 3e-5), (1e-5, 1e-4), strict=True)
    for name, got, (exact, eager, norm, atol) in zip(FACTORS, result, others, strict=True):
        assert_matches(got, exact, atol=math.inf, norm=norm, name=name)
        assert_matches(got, eager, rtol=1e-4, atol=atol, norm=math.inf, name=name)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("condition", [1.5, 30, 500, 2e3, 7e3, 1e5])
def test_any_condition_number(spectrum, condition):
    """The middle values lie on both sides of the kernel's choice between iteration and elimination."""
    assert_in_band(with_spectrum(condition ** SPECTRA[spectrum] - 1), band=ACCURACY_CLASS)


@pytest.mark.parametrize("gain", [500, 1e4])
def test_a_frame_of_high_gain(gain):
    """B is then large just where the inverse is small, so the injection is what a cancellation leaves."""
    assert_in_band(make_frames(MATRICES, tokens=16, gain=gain), band=ACCURACY_CLASS)


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e-3, 100, 1e6, 1e30])
def test_any_scale_of_a(scale):
    assert_in_band(with_spectrum(scale * (1 + RAMP)), band=ACCURACY_CLASS)


def test_each_row_of_b_is_accurate_at_its_own_scale():
    """From 3e-36 to 1e30, nearly all of them outside fp16's range."""
    frames = make_frames(MATRICES)
    scales = 2.0 ** torch.linspace(-118, 100, SIZE, device=DEVICE).round()[:, None]
    transition, injection = frames.but(B=frames.B * scales).run()
    assert_in_band(frames, (transition, injection / scales))


def test_a_slightly_indefinite_a_is_still_inverted():
    """Rounding makes a singular A indefinite. What matters is that I + A stays positive definite."""
    assert_in_band(with_spectrum(4 * RAMP - 0.5), band=ACCURACY_CLASS)


def test_matrices_that_take_different_paths_share_a_batch():
    frames = with_spectrum(RAMP, matrices=3)
    frames.A.mul_(frames.A.new_tensor([1e-3, 1e5, 10])[:, None, None])
    together = frames.run()
    for n in range(3):
        alone = frames.map(lambda tensor, n=n: tensor[n]).run()
        assert all(torch.equal(factor[n], own) for factor, own in zip(together, alone, strict=True))


@pytest.mark.parametrize("rule", SOLVING_RULES)
def test_fused_rules_equal_the_eager_chain(rule):
    frames = make_frames(*((4, 2) if ON_GPU else (2, 1)), tokens=48)
    fused = frames.apply(rule, fused=True)
    assert_factors_match(fused, frames.apply(rule), rtol=2e-5, atol=2e-5, norm=2e-5)
    assert_factors_match(fused, frames.expected(rule))


@pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])
@pytest.mark.parametrize("rule", [*SOLVING_RULES, "sana_scaled"])
@pytest.mark.parametrize(("size", "tokens"), [(5, 1), (SIZE, 1008), (130, 7)])
def test_every_rule_at_any_size(size, tokens, rule, fused):
    frames = make_frames(1, size=size)
    assert_factors_match(frames.apply(rule, tokens, fused=fused), frames.expected(rule, tokens))
