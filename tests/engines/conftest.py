"""The engines' own code on our kernels. Files named wheels_*.py need `./noxw -s engines`."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent / "support"))


@pytest.fixture
def served(monkeypatch):
    """The names of our functions that an engine has called, and that did not refuse."""
    from kernlane_kernels.engines import _fallback

    names, attempt = [], _fallback.attempt

    def noting(ours, args, kwargs):
        result = attempt(ours, args, kwargs)
        names.append(ours.__name__)
        return result

    monkeypatch.setattr(_fallback, "attempt", noting)
    monkeypatch.setattr(_fallback, "REPORTED", set())
    return names
