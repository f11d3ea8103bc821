"""Random inputs for the VDN delta factors, and the error bands that their results must stay in."""

from typing import NamedTuple

import torch
from kernel_calls import DEVICE, ON_GPU, normal, uniform
from torch.nn.functional import normalize, silu

import kernlane_kernels
import kernlane_refs
from kernlane import assert_matches

SIZE = 128
FACTORS = ("transition", "injection")
SOLVING_RULES = ("vdn_solve", "vdn_scaled")
# Errors are compared over a whole batch, and more matrices make their ratio steadier.
MATRICES = 16 if ON_GPU else 1


class Frames(NamedTuple):
    A: torch.Tensor
    B: torch.Tensor
    alpha: torch.Tensor

    def but(self, **changes):
        return self._replace(**changes)

    def map(self, function):
        return Frames(*map(function, self))

    def run(self, package=kernlane_kernels):
        return package.vdn_delta_factors(*self)

    def apply(self, rule, tokens=48, package=kernlane_kernels, **options):
        return package.delta_factor_apply(
            rule, self.alpha, self.A, self.B, tokens_per_frame=tokens, **options
        )

    def expected(self, rule="vdn_solve", tokens=48):
        return self.map(torch.Tensor.double).apply(rule, tokens, kernlane_refs)


def make_frames(*batch, tokens=48, gain=1, size=SIZE):
    """What VDN-H3 feeds the operator: A = Σ beta k kᵀ and B = Σ beta v kᵀ over a frame's tokens."""
    k = normalize(silu(normal(*batch, tokens, size)), dim=-1)
    v, beta = silu(normal(*batch, tokens, size)), gain * normal(*batch, tokens, 1).sigmoid()
    return Frames(_symmetric(k.mT @ (beta * k)), v.mT @ (beta * k), uniform(0.1, 1, *batch, size))


def with_spectrum(eigenvalues, matrices=MATRICES):
    """A has these eigenvalues along random directions, and B is unrelated to it."""
    Q = torch.linalg.qr(torch.randn(matrices, SIZE, SIZE, dtype=torch.float64)).Q
    A = _symmetric(Q * eigenvalues @ Q.mT).to(DEVICE, torch.float32)
    return Frames(A, normal(matrices, SIZE, SIZE), uniform(0.1, 1, matrices, SIZE))


def assert_in_band(frames, result=None, band=1.5):
    """Against float64, each factor's error is at most `band` times the eager chain's, plus 1e-7."""
    results = zip(result or frames.run(), frames.expected(), frames.run(kernlane_refs), strict=True)
    for name, (got, exact, eager) in zip(FACTORS, results, strict=True):
        assert got.dtype == torch.float32, f"{name} is {got.dtype}"
        assert_matches(got, exact, baseline=eager, band=band, name=name)


def assert_factors_match(result, expected, **bounds):
    for name, got, wanted in zip(FACTORS, result, expected, strict=True):
        assert_matches(got, wanted, name=name, **bounds)


def _symmetric(A):
    return ((A + A.mT) / 2).contiguous()
