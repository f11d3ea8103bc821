import os

import pytest

from kernlane import register_cuda_ci

register_cuda_ci(est_time=5, stage="unit", runner_config="1-gpu-h100", nightly=True)
register_cuda_ci(est_time=5, suite="unit", runner_config="inference")


@pytest.mark.timeout(250)
def test_environment():
    assert os.environ["TRITON_INTERPRET"] == str(int(os.environ["KERNLANE_TARGET"] == "cpu"))
    assert os.environ["KERNLANE_SEED"].isdecimal()


@pytest.mark.requires(gpu=True, capability=(9, 0), memory_gib=1, caching_allocator=True)
def test_one_card():
    assert os.environ["KERNLANE_TARGET"] == "h100"


@pytest.mark.requires(gpus=2)
def test_two_cards():
    assert "," in os.environ["CUDA_VISIBLE_DEVICES"]
