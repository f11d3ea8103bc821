"""Kernels run on the GPU when there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

from kernlane.testing.quick_interpreter import speed_up_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, as the first test file imports it.


def pytest_configure(config):
    # The interpreter computes with NumPy, which warns of infinities that a kernel masks out or relies on.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    if not torch.cuda.is_available():
        speed_up_interpreter()
