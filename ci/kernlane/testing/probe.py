"""Record the versions, and optionally the GPUs, that the tests will really get.

Usage: python -m kernlane.testing.probe OUTPUT_FILE [--gpus]
"""

import contextlib
import importlib.metadata
import importlib.util
import platform
import sys
from pathlib import Path

from kernlane.contract.messages import Environment
from kernlane.testing.cuda_driver import usable_gpus
from kernlane.testing.gpu import visible_gpus
from kernlane.testing.packages import installed_packages
from kernlane.util.stamped_files import write_record


def probe(*, ask_torch: bool) -> Environment:
    versions = {"python": platform.python_version()}
    for package in ("torch", "triton", "numpy", "pytest", "pytest-xdist"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if not ask_torch or importlib.util.find_spec("torch") is None:
        return Environment(versions, usable_gpus() if ask_torch else None, installed_packages())
    import torch

    versions["torch"] = str(torch.__version__)
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    if gpus := visible_gpus():
        torch.ones(1, device="cuda")  # A build with no code for this card fails here, and not in every test.
        torch.cuda.synchronize()
    return Environment(versions, gpus, packages=installed_packages())


if __name__ == "__main__":
    write_record(Path(sys.argv[1]), probe(ask_torch="--gpus" in sys.argv[2:]))
