"""Spare Python's cycle collector a search for garbage among many new objects that are all kept."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_BETWEEN_SEARCHES = 100_000


@contextlib.contextmanager
def rarely_collected() -> Iterator[None]:
    """A threshold that is set inside, as by a user's module, is left to stand."""
    usual = gc.get_threshold()[0]
    gc.set_threshold(usual and _ALLOCATIONS_BETWEEN_SEARCHES)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _ALLOCATIONS_BETWEEN_SEARCHES:
            gc.set_threshold(usual)
