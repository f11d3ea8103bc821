"""Follow the lanes whose integer arithmetic has overflowed, to see whether they end up in an address.

An overflow is no fault in itself: a hash relies on it, and a masked lane goes nowhere.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernlane.testing.bounds.findings import Site, current_site

Handle = Any  # The interpreter's value: a NumPy array `data`, with Triton's `dtype`.

# Among a handle's attributes: for each lane, the number of the overflow that it stems from, or 0.
_LABELS = "kernlane.overflows"
_CAN_OVERFLOW = (np.add, np.subtract, np.multiply, np.left_shift)
# Code that goes on to pick bits out of a number has meant it to wrap.
_PICK_BITS = (np.bitwise_and, np.bitwise_xor)


class Overflow(NamedTuple):
    site: Site
    exact: NDArray[Any]
    wrapped: NDArray[Any]


class Overflows:
    """The overflows of one program. Until there is one, no value has labels, and following costs nothing."""

    def __init__(self) -> None:
        self.seen: list[Overflow] = []

    def computed(self, result: Handle, left: Handle, right: Handle, operation: Any) -> None:
        dtype = result.data.dtype
        if dtype.kind not in "iu" or operation in _PICK_BITS or (operation is np.fmod and dtype.kind == "u"):
            return
        if dtype.itemsize < 8 and operation in _CAN_OVERFLOW:
            self._compare(result, operation(left.data, right.data, dtype=np.int64))
        self.inherit(result, (left, right))

    def converted(self, result: Handle, source: Handle) -> None:
        if result.data.dtype.kind in "iu" and source.data.dtype.kind in "iu":
            if result.data.itemsize < source.data.itemsize:
                self._compare(result, source.data)
            self.inherit(result, (source,))

    def inherit(self, result: Handle, sources: Iterable[Handle]) -> None:
        """Each lane of the result was computed from the same lane of the sources."""
        for source in sources if self.seen else ():
            if (labels := source.attr.get(_LABELS)) is not None:
                labels = np.where(labels, labels, result.attr.get(_LABELS, 0))
                result.attr[_LABELS] = np.broadcast_to(labels, result.data.shape)

    def moved(self, results: Any, sources: list[Handle], move: Callable[..., Any], label_type: Any) -> None:
        """The results hold the sources' lanes in new places, so `move` does the same to their labels."""
        if not any(_LABELS in source.attr for source in sources):
            return
        labels = [source.attr.get(_LABELS, np.zeros(source.data.shape, np.int64)) for source in sources]
        moved = move(*(type(sources[0])(each, label_type) for each in labels))
        pairs = zip(results, moved, strict=True) if isinstance(results, tuple) else [(results, moved)]
        for result, its_labels in pairs:
            result.attr[_LABELS] = its_labels.data

    def behind(self, pointers: Handle, live: NDArray[np.bool_]) -> tuple[int, str] | None:
        """The first live lane that stems from an overflow, by its place among them, and that overflow."""
        if (labels := pointers.attr.get(_LABELS)) is None or not (labels := labels[live]).any():
            return None
        lane = int(labels.nonzero()[0][0])
        number, place = divmod(int(labels[lane]), 2**32)
        site, exact, wrapped = self.seen[number - 1]
        what = f"{exact.flat[place]} does not fit in {wrapped.dtype}, and became {wrapped.flat[place]}"
        return lane, f"{site}: {site.source}\n    {what}"

    def _compare(self, result: Handle, exact: NDArray[Any]) -> None:
        differs = exact != result.data
        if np.count_nonzero(differs) and "overflow" not in (site := current_site()).allows:
            self.seen.append(Overflow(site, exact, result.data))
            places = np.arange(differs.size).reshape(differs.shape)
            result.attr[_LABELS] = np.where(differs, len(self.seen) * 2**32 + places, 0)
