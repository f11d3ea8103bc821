"""A probe that sees nothing must fail, or the tests that rely on it would pass whatever happened."""

import pytest
import torch
from kernel_checks import needs_gpu
from launch_probes import syncs_forbidden, variants_launched
from odd_tensors import never_written


def test_a_block_in_which_no_launch_is_seen_fails():
    with pytest.raises(AssertionError, match="saw no launch"), variants_launched():
        pass


@needs_gpu
def test_a_sync_guard_that_lets_a_sync_through_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"), syncs_forbidden():
        pass


def test_a_write_that_changes_nothing_is_noticed():
    with pytest.raises(AssertionError, match="was written"), never_written((3, 2000)) as ones:
        ones[2, 5] = 1
