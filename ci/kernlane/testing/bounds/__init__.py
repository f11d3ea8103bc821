"""`--sanitize bounds`: check each load, store and atomic that Triton's interpreter makes.

Start reading at `launch.py`. This module imports neither NumPy nor Triton, and the tests may never do so.
"""

from functools import cache
from types import ModuleType

from kernlane.testing.after_import import after_import


@cache
def check_bounds() -> None:
    """Check every launch from now on. Triton may be imported before this call, or after it."""
    after_import("triton.runtime.interpreter", _install)


def _install(interpreter: ModuleType) -> None:
    from kernlane.testing.bounds.hooks import install

    install(interpreter)
