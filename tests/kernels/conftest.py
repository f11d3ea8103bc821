"""Kernel tests run on the GPU when there is one, and otherwise in Triton's interpreter."""

import os
import sys
from pathlib import Path

import pytest
import torch

from kernlane.testing.quick_interpreter import speed_up_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.
# Or each worker would start a pool of compilers as large as the machine, for a few tiny graphs.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

sys.path.insert(0, str(Path(__file__).parent / "support"))
pytest.register_assert_rewrite("kernel_checks")


def pytest_configure(config):
    # The interpreter computes with NumPy, which warns of infinities that a kernel masks out or relies on.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    if not torch.cuda.is_available():
        speed_up_interpreter()
