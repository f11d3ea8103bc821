"""The shortcuts through Triton's interpreter change no result, and excuse no wrong kernel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernlane.testing.quick_interpreter import KNOWN_VERSIONS

REPOSITORY = Path(__file__).resolve().parents[2]

SCRIPT = """
import pytest
import torch
import triton
import triton.language as tl
from kernel_calls import FEW_HEADS, make_call
from kernel_checks import assert_same_bits
from kernel_operators import CONV_UPDATE, GDN_DECODE, KDA_GENERAL
from kernlane.testing.quick_interpreter import speed_up_interpreter

@triton.jit
def widen(source, target, READ: tl.constexpr, WRITTEN: tl.constexpr):
    values = tl.load(source + tl.arange(0, READ)).to(tl.float32)
    tl.store(target + tl.arange(0, WRITTEN), values + tl.zeros((WRITTEN,), tl.float32))

calls = [make_call(operator, [2], **FEW_HEADS) for operator in (CONV_UPDATE, GDN_DECODE, KDA_GENERAL)]
plain = [call.run() for call in calls]
speed_up_interpreter()
for call, result in zip(calls, plain):
    assert_same_bits(call.run(), result)

every_bf16, wide = torch.arange(2**16).short().view(torch.bfloat16), torch.zeros(2**16)
widen[(1,)](every_bf16, wide, 2**16, 2**16)
torch.testing.assert_close(wide, every_bf16.float(), rtol=0, atol=0, equal_nan=True)

for sizes, complaint in [((2, 4), "incompatible dimensions"), ((3, 3), "power of 2")]:
    with pytest.raises(triton.TritonError, match=complaint):
        widen[(1,)](every_bf16, wide, *sizes)
"""


def test_results_and_errors_stay_the_same(tmp_path):
    if pytest.importorskip("triton").__version__ not in KNOWN_VERSIONS:
        pytest.skip("this Triton is left alone")
    roots = [str(REPOSITORY / root) for root in ("ci", "kernels", "refs", "tests/kernels/support")]
    path = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    script = tmp_path / "compare.py"  # Triton reads a kernel's source from its file.
    script.write_text(SCRIPT)
    process = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
