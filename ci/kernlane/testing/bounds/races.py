"""Who first read and wrote each element of one storage, during one launch."""

import mmap
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from kernlane.testing.bounds.operands import Offsets

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13.


class Kind(Enum):
    LOAD = "loads"
    STORE = "stores to"
    ATOMIC = "atomically updates"


_CLASHES = {
    Kind.LOAD: (Kind.STORE, Kind.ATOMIC),
    Kind.STORE: (Kind.STORE, Kind.ATOMIC, Kind.LOAD),
    Kind.ATOMIC: (Kind.STORE, Kind.LOAD),
}


class Shadow:
    """For each kind and width of access, a mark on each element of that width in the storage.

    Marks count down through a launch, and 0 means untouched. The interpreter runs programs one by one, so a
    mark above the one that a program began with is another program's, and the greatest is the earliest.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._marks: dict[tuple[Kind, int], NDArray[np.uint32]] = {}

    def visit(self, kind: Kind, offsets: Offsets, width: int, mark: int, own: int) -> tuple[int, int] | None:
        """Leave the mark. But if one above `own` clashes, give its place in `offsets`, and that mark."""
        elements = offsets // width
        for (other, other_width), marks in self._marks.items():
            if other in _CLASHES[kind]:
                for part in range(0, width, other_width):
                    earlier = marks.take(
                        elements if other_width == width else (offsets + part) // other_width
                    )
                    if earlier[place := int(earlier.argmax())] > own:
                        return place, int(earlier[place])
        if (kind, width) not in self._marks:
            self._marks[kind, width] = _zeros(self._size // width + 1)
        marks = self._marks[kind, width]
        marks[elements] = mark if kind is Kind.STORE else np.maximum(marks.take(elements), mark)
        return None


def _zeros(count: int) -> NDArray[np.uint32]:
    """Only the pages that are touched take memory. A test of far offsets touches little of a vast tensor."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, 4 * count, flags), np.uint32)
