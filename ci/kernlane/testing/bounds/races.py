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
    """For each kind of access, a mark on each cell of the storage. A cell is as wide as the narrowest access.

    Marks count down through a launch, and 0 means untouched. The interpreter runs programs one by one, so a
    mark above the one that a program began with is another program's, and the greatest is the earliest.
    """

    def __init__(self, size: int, cell_size: int) -> None:
        self._size = size
        self._cell_size = cell_size
        self._marks: dict[Kind, NDArray[np.uint32]] = {}

    def visit(self, kind: Kind, offsets: Offsets, width: int, mark: int, own: int) -> tuple[int, int] | None:
        """Mark the cells. If a mark above `own` clashes, give the place in `offsets`, and that mark."""
        if width < self._cell_size:
            self._marks = {k: marks.repeat(self._cell_size // width) for k, marks in self._marks.items()}
            self._cell_size = width
        cells, each = offsets >> (self._cell_size.bit_length() - 1), width // self._cell_size
        if each > 1:
            cells = (cells[:, None] + np.arange(each)).ravel()
        for other in _CLASHES[kind]:
            if other in self._marks and (earlier := self._marks[other].take(cells)).max() > own:
                first = int((earlier > own).argmax())
                return first // each, int(earlier[first])
        if (marks := self._marks.get(kind)) is None:
            marks = self._marks[kind] = _zeros(-(-self._size // self._cell_size))
        marks[cells] = mark if kind is Kind.STORE else np.maximum(marks.take(cells), mark)
        return None


def _zeros(count: int) -> NDArray[np.uint32]:
    """Only the pages that are touched take memory. A test of far offsets touches little of a vast tensor."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, 4 * count, flags), np.uint32)
