"""What a test or script leaves behind, read once it has ended."""

import math
import sys
from dataclasses import dataclass

from kernlane.contract.traces import Trace
from kernlane.testing import gpu


@dataclass(frozen=True)
class Aftermath:
    gpu_fault: str | None = None
    out_of_memory: bool = False
    peak_gpu_bytes: int | None = None
    tolerance_used: float | None = None
    trace: Trace | None = None  # A script's.


def take_aftermath(*, out_of_memory: bool = False) -> Aftermath:
    """Wait for the GPU, then read and reset the counters."""
    compare = sys.modules.get("kernlane.testing.compare")  # Importing it would import torch.
    share = compare.take_tolerance_used() if compare else None
    fault = gpu.pending_fault()
    return Aftermath(
        gpu_fault=fault,
        out_of_memory=out_of_memory,
        peak_gpu_bytes=None if fault else gpu.take_peak_bytes(),
        tolerance_used=share if share is not None and math.isfinite(share) else None,
    )
