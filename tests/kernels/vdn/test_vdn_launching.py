"""VDN's two paths and its unfused rules on a GPU: graphs, bad matrices, repeatability and size."""

import pytest
import torch
from kernel_checks import needs_gpu
from launch_probes import replayed, same_bits, syncs_forbidden
from torch.nn.functional import pad
from vdn_calls import SOLVING_RULES, Frames, assert_factors_match, assert_in_band, make_frames

pytestmark = needs_gpu


def mixed_frames(matrices):
    """Every other matrix is too ill-conditioned for the iteration."""
    frames = make_frames(matrices)
    frames.A[1::2] *= 1e4
    return frames


@pytest.mark.requires(caching_allocator=True)
def test_a_graph_chooses_its_path_when_it_is_replayed():
    later = mixed_frames(16)
    result = replayed(lambda *tensors: Frames(*tensors).run(), make_frames(16), later)
    assert same_bits(result, later.run())
    assert_in_band(later, result, band=3)


@pytest.mark.requires(caching_allocator=True)
@pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])
def test_a_rule_can_be_captured(fused):
    later = make_frames(16)
    result = replayed(
        lambda *inputs: Frames(*inputs).apply("vdn_scaled", fused=fused), make_frames(16), later
    )
    assert_factors_match(result, later.expected("vdn_scaled"))


@pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])
@pytest.mark.parametrize("rule", [*SOLVING_RULES, "sana_scaled"])
def test_the_host_never_waits_even_for_a_bad_matrix(rule, fused):
    frames = make_frames(4)
    frames.A[0] = torch.nan
    with syncs_forbidden():
        result = frames.apply(rule, fused=fused)
    assert result[0][0].isnan().all()
    assert_factors_match([factor[1:] for factor in result], frames.map(lambda x: x[1:]).expected(rule))


def test_both_paths_repeat_their_bits():
    frames = mixed_frames(300)
    first = frames.run()
    assert_in_band(frames, first, band=3)
    assert all(same_bits(frames.run(), first) for _ in range(49))


@pytest.mark.requires(memory_gib=25)
def test_matrices_past_two_billion_elements_and_past_a_grid_axis():
    tail, skipped = mixed_frames(4), 2**17
    tail = tail.but(B=tail.A)  # One tensor in both roles saves 8 GiB.
    A, alpha = pad(tail.A, (0, 0, 0, 0, skipped, 0)), pad(tail.alpha, (0, 0, skipped, 0))
    assert same_bits([factor[skipped:] for factor in Frames(A, A, alpha).run()], tail.run())
