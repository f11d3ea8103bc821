"""GPU kernel CI with a per-hardware test matrix.

The public interface is the command line and the two names below. Importing it never imports torch.
"""

from typing import TYPE_CHECKING

from kernlane.contract.registration import register_cuda_ci

if TYPE_CHECKING:
    from kernlane.testing.compare import assert_matches

__all__ = ["assert_matches", "register_cuda_ci"]


def __getattr__(name: str) -> object:
    if name == "assert_matches":
        from kernlane.testing.compare import assert_matches

        return assert_matches
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
