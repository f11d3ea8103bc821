"""VDN inputs whose answers are known in closed form, bad matrices among them."""

import pytest
import torch
from kernel_calls import DEVICE
from vdn_calls import SIZE, assert_factors_match, make_frames

import kernlane_refs

FORMS = {
    "kernel": lambda frames: frames.run(),
    "eager": lambda frames: frames.apply("vdn_solve"),
    "ref": lambda frames: frames.run(kernlane_refs),
}
pytestmark = pytest.mark.parametrize("factors", FORMS.values(), ids=FORMS)


def test_a_zero_a_gives_alpha_and_b(factors):
    """The eager chain is exact here, so all that is left of the error band is its 1e-7."""
    frames = make_frames(1)
    assert_factors_match(
        factors(frames.but(A=0 * frames.A)), (frames.alpha.diag_embed(), frames.B), norm=1e-7
    )


def test_zero_rows_of_b_and_alpha_stay_zero(factors):
    frames = make_frames(1)
    frames.B[0, 3], frames.alpha[0, 5] = 0, 0
    transition, injection = result = factors(frames)
    assert not transition[0, 5].any()
    assert not injection[0, 3].any()
    assert_factors_match(result, frames.expected())


def test_fp32_is_not_rounded_to_tf32(factors):
    """TF32 and fp16 would both take 1 + 2⁻¹² for 1. A is c·11ᵀ/128, which Sherman-Morrison inverts."""
    c, frames = 1 + 2**-12, make_frames(1)
    frames.A.fill_(c / SIZE)
    frames.B.fill_(c)
    frames.alpha.fill_(c)
    inverse = torch.eye(SIZE, dtype=torch.float64, device=DEVICE)[None] - c / (1 + c) / SIZE
    assert_factors_match(factors(frames), (c * inverse, torch.full_like(inverse, c / (1 + c))))


@pytest.mark.parametrize(
    ("rows", "columns", "value"),
    [
        pytest.param([90, 7], [7, 90], torch.nan, id="NaN"),
        pytest.param([7], [90], torch.nan, id="NaN above the diagonal"),
        pytest.param([90, 7], [7, 90], torch.inf, id="infinite"),
        pytest.param([90, 7], [7, 90], 40.0, id="indefinite with a positive diagonal"),
        pytest.param([127], [127], -3.0, id="indefinite at the last pivot"),
        pytest.param([0], [0], -1.0, id="a zero pivot"),
        pytest.param([7], [7], torch.inf, id="infinite on the diagonal"),
    ],
)
def test_one_bad_matrix_gives_nan_and_spares_its_neighbours(factors, rows, columns, value):
    frames = make_frames(3)
    neighbours = frames.map(lambda tensor: tensor[::2]).expected()
    frames.A[1, rows, columns] = value
    result = factors(frames)
    assert all(factor[1].isnan().all() for factor in result)
    assert_factors_match([factor[::2] for factor in result], neighbours)


@pytest.mark.parametrize("batch", [(), (0,), (3, 0), (1, 2, 1)], ids=str)
def test_any_batch_shape(factors, batch):
    frames = make_frames(*batch)
    result = factors(frames)
    assert [factor.shape for factor in result] == [frames.A.shape] * 2
    if frames.A.numel():
        assert_factors_match(result, frames.expected())


def test_a_last_pivot_of_zero_gives_nan_rather_than_infinity(factors):
    """I + A is the identity with ones along its last row and column, and 127 in the corner."""
    frames = make_frames(1)
    frames.A.zero_()
    frames.A[0, -1, :] = frames.A[0, :, -1] = 1
    frames.A[0, -1, -1] = SIZE - 2
    assert all(factor.isnan().all() for factor in factors(frames))
