"""The checks of one launch.

Each tensor argument's pointer gets a tag in its top bits, which no real address uses. Whatever a kernel does
to a pointer, the tag goes with it, lane by lane. So an access can be held against the very tensor that its
pointer came from, even if it lands in another. The tag comes off just before memory is touched.
"""

import contextlib
import gc
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernlane.testing.bounds.findings import BoundsError, Site, current_site, found, sites_up_to
from kernlane.testing.bounds.operands import Offsets, Operand
from kernlane.testing.bounds.overflows import Handle, Overflows
from kernlane.testing.bounds.races import Kind, Shadow

Addresses = NDArray[np.uint64]

_TAG_SHIFT = 52
_HALF_A_TAG = 1 << (_TAG_SHIFT - 1)  # Added to round, so that a pointer moved below zero keeps its tag.
_MOST_TAGS = 2**11 - 1
_FIRST_MARK = 2**32 - 1


def untagged(pointers: Addresses) -> Addresses:
    return pointers - (pointers + np.uint64(_HALF_A_TAG) & np.uint64(2**64 - 2**_TAG_SHIFT))


class _Access(NamedTuple):
    program: tuple[int, ...]
    kind: Kind
    site: Site


class Launch:
    """Made as a launch begins. It tags the arguments, and then hears of each program and of each access."""

    def __init__(self, kernel: Any, may_race: frozenset[str] = frozenset()) -> None:
        self.overflows = Overflows()
        self.error: BoundsError | None = None
        self._kernel = kernel
        self._may_race = may_race
        self._operands: list[Operand] = []  # Tag 1 is the first. Tag 0 is for memory that no tensor owns.
        self._storages: list[tuple[int, int, Any]] | None = None
        self._storage_tags: dict[int, int] = {}
        self._shadows: dict[int, Shadow] = {}
        self._accesses: list[_Access] = []  # Each has a mark, counting down from _FIRST_MARK.
        self._program: tuple[int, ...] = ()
        self._own_mark = _FIRST_MARK
        self._is_alone = False

    def tag(self, name: str, tensor: Any) -> int:
        """What to add to the tensor's pointer."""
        if len(self._operands) == _MOST_TAGS:
            raise found(
                f"{self._kernel.__name__} uses more tensors than the {_MOST_TAGS} that can be told apart"
            )
        self._operands.append(Operand.of(name, tensor))
        return len(self._operands) << _TAG_SHIFT

    def tagged_by_storage(self, addresses: Addresses) -> Addresses:
        """A pointer made from an integer, such as a `data_ptr()`, belongs to the storage it lies in."""
        torch, pointers = sys.modules["torch"], addresses.copy()
        if self._storages is None:
            self._storages = _live_storages(torch)
        low, high = int(addresses.min()), int(addresses.max())
        for start, end, storage in self._storages:
            if start <= high and low < end and (inside := (addresses >= start) & (addresses < end)).any():
                if start not in self._storage_tags:
                    whole = torch.empty(0, dtype=torch.uint8).set_(storage)
                    self._storage_tags[start] = self.tag(f"(the bytes at {start:#x})", whole)
                pointers[inside] = addresses[inside] + np.uint64(self._storage_tags[start])
        return pointers

    def begin_program(self, program: tuple[int, ...], grid: tuple[int, ...]) -> None:
        self._program, self._is_alone = program, grid == (1, 1, 1)
        self._own_mark = _FIRST_MARK - len(self._accesses)
        self.overflows = Overflows()

    def check(self, kind: Kind, pointers: Handle, mask: Any, width: int) -> None:
        """Raise unless the lanes under the mask may each touch `width` bytes."""
        live = np.asarray(mask, bool)
        if live.shape != pointers.data.shape:
            live = np.broadcast_to(live, pointers.data.shape)
        addresses = pointers.data[live].view(np.int64)
        if not addresses.size:
            return
        if overflow := self.overflows.behind(pointers, live):
            lane, cause = overflow
            raise self._finding("overflow in an address", kind, int(addresses[lane]), f"from {cause}")
        low, high = int(addresses.min()), int(addresses.max())
        if _tag_of(low) == _tag_of(high):
            self._check_operand(kind, addresses, low, high, width)
            return
        tags = _tag_of(addresses)
        for tag in np.unique(tags):
            some = addresses[tags == tag]
            self._check_operand(kind, some, int(some.min()), int(some.max()), width)

    def _check_operand(self, kind: Kind, addresses: Offsets, low: int, high: int, width: int) -> None:
        if not _tag_of(low):
            return
        operand, base = self._origin(low)
        if operand is None:
            raise self._finding("out of bounds", kind, low, "its offset is too wild to tell the argument")
        if operand.levels or low < base or high + width > base + operand.span:
            held = operand.holds(addresses - base, width)
            if not held.all():
                share = f"{held.size - np.count_nonzero(held)} of {held.size} unmasked lanes lie outside it"
                raise self._finding("out of bounds", kind, int(addresses[held.argmin()]), share)
        if int(np.bitwise_or.reduce(addresses)) % width:
            address = int(addresses[(addresses % width).argmax()])
            raise self._finding("misaligned", kind, address, f"the address is no multiple of {width} bytes")
        if not self._is_alone and operand.name not in self._may_race:
            self._check_races(kind, operand, addresses, base, width)

    def _check_races(self, kind: Kind, operand: Operand, addresses: Offsets, base: int, width: int) -> None:
        site = current_site()
        if "race" in site.allows:
            return
        # By storage, since two arguments may be views of the same memory.
        if not (shadow := self._shadows.get(operand.storage_address)):
            shadow = self._shadows[operand.storage_address] = Shadow(operand.storage_size)
        offsets = addresses - (base - operand.address + operand.storage_address)
        mark = _FIRST_MARK - len(self._accesses)
        self._accesses.append(_Access(self._program, kind, site))
        if clash := shadow.visit(kind, offsets, width, mark, self._own_mark):
            other = self._accesses[_FIRST_MARK - clash[1]]
            who = f"program {other.program} {other.kind.value} the same element"
            raise self._finding(
                "race", kind, int(addresses[clash[0]]), f"{who} at {other.site}: {other.site.source}"
            )

    def _origin(self, address: int) -> tuple[Operand | None, int]:
        """The operand that a tagged address came from, and the tagged address of its first element."""
        if not 0 < (tag := _tag_of(address)) <= len(self._operands):
            return None, 0
        return self._operands[tag - 1], self._operands[tag - 1].address + (tag << _TAG_SHIFT)

    def _finding(self, fault: str, kind: Kind, address: int, detail: str) -> BoundsError:
        (site, *calls), (operand, base) = sites_up_to(self._kernel.__code__), self._origin(address)
        element = operand.element_at(address - base) if operand else f"the address {address % 2**64:#x}"
        where = f"{self._kernel.__name__} at {site}: program {self._program}"
        lines = [f"{fault} in {where} {kind.value} {element}", site.source]
        lines += [f"called from {call}: {call.source}" for call in calls]
        if operand:
            lines.append(f"{operand}, and this is offset {(address - base) // operand.item_size}")
        self.error = found("\n  ".join([*lines, detail]))
        return self.error


def _tag_of(address: Any) -> Any:
    return address + _HALF_A_TAG >> _TAG_SHIFT


def _live_storages(torch: Any) -> list[tuple[int, int, Any]]:
    """Each with its start and end. Where one is a window on another, the larger comes last, and wins."""
    # By exact type, since `isinstance` wakes lazy objects, and a subclass may have no memory.
    kinds = {torch.Tensor, torch.nn.Parameter}
    tensors = [each for each in gc.get_objects() if type(each) in kinds]
    storages = []
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # A sparse or a traced tensor has no address.
            if tensor.is_cpu and tensor.untyped_storage().data_ptr():
                storages.append(tensor.untyped_storage())
    storages.sort(key=lambda storage: storage.nbytes())
    return [(each.data_ptr(), each.data_ptr() + each.nbytes(), each) for each in storages]
