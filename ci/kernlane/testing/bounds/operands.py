"""Which bytes belong to a tensor that a kernel was given."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Offsets = NDArray[np.int64]


class _Level(NamedTuple):
    """Copies, `stride` bytes apart, of all that lies inside, which spans `inner` bytes."""

    copies: int
    stride: int
    inner: int


@dataclass(frozen=True)
class Operand:
    """A tensor as runs of adjacent bytes, repeated at each of some levels. A dense tensor is a single run."""

    name: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int
    storage_address: int
    storage_size: int
    run: int
    levels: tuple[_Level, ...]  # Outermost first.
    span: int

    @classmethod
    def of(cls, name: str, tensor: Any) -> Self:
        shape, strides, item_size = tuple(tensor.shape), tuple(tensor.stride()), tensor.element_size()
        run = span = item_size
        levels: list[_Level] = []
        for stride, count in sorted(zip((stride * item_size for stride in strides), shape, strict=True)):
            if count < 2 or not stride:
                continue
            if not levels and stride <= run:
                run += (count - 1) * stride
            elif levels and stride == levels[0].copies * levels[0].stride:
                levels[0] = _Level(levels[0].copies * count, levels[0].stride, levels[0].inner)
            else:
                levels.insert(0, _Level(count, stride, span))
            span += (count - 1) * stride
        if 0 in shape:
            run, span, levels = 0, 0, []
        storage = tensor.untyped_storage()
        place = (storage.data_ptr(), storage.nbytes())
        return cls(name, tensor.data_ptr(), shape, strides, item_size, *place, run, tuple(levels), span)

    def holds(self, offsets: Offsets, width: int, depth: int = 0) -> NDArray[np.bool_]:
        """Whether the `width` bytes at each offset from the first element are the tensor's."""
        if depth == len(self.levels):
            return (offsets >= 0) & (offsets <= self.run - width)
        count, stride, inner = self.levels[depth]
        copy = np.minimum(np.maximum(offsets // stride, 0), count - 1)
        held = self.holds(offsets - copy * stride, width, depth + 1)
        # Where copies interleave, as `as_strided` allows, a byte may belong to an earlier one.
        for back in range(1, min(count, -(-inner // stride))):
            held |= self.holds(offsets - np.maximum(copy - back, 0) * stride, width, depth + 1)
        return held

    def element_at(self, offset: int) -> str:
        """As in `x[2, 8]`. An offset that is no element's gives an index outside the shape."""
        rest, index = offset // self.item_size, [0] * len(self.shape)
        axes = [axis for axis, stride in enumerate(self.strides) if stride and self.shape[axis] != 1]
        for axis in sorted(axes, key=lambda axis: -self.strides[axis]):
            index[axis] = abs(rest) // self.strides[axis] * (-1 if rest < 0 else 1)
            rest -= index[axis] * self.strides[axis]
        return f"{self.name}[{', '.join(map(str, index))}]" + (
            f" {'-+'[rest > 0]} {abs(rest)}" if rest else ""
        )

    def __str__(self) -> str:
        return f"{self.name} has shape {self.shape} and strides {self.strides}"
