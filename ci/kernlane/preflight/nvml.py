"""The machine's GPUs, from NVML."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from kernlane.model.hardware import Gpu, Health, Machine

_MIG_ENABLED = 1  # NVML_DEVICE_MIG_ENABLE
_EXCLUSIVE_PROCESS = 3  # NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
# Of nvmlClocksEventReasons: power cap, hardware slowdown, two for heat, and power brake. Not idling.
_THROTTLING = 0x04 | 0x08 | 0x20 | 0x40 | 0x80


@dataclass(frozen=True)
class Board:
    """A physical GPU. Multi-Instance GPU (MIG) can divide it into slices, and each is then a card."""

    whole: Gpu
    slices: tuple[Gpu, ...] | None = None

    @property
    def cards(self) -> tuple[Gpu, ...]:
        return (self.whole,) if self.slices is None else self.slices


def read_machine(*, with_gpus: bool) -> Machine:
    """This machine, with the GPUs that an inherited CUDA_VISIBLE_DEVICES leaves to us."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    driver, boards = _inventory() if with_gpus else (None, [])
    return Machine(platform.machine(), cores, driver, visible(boards, os.environ.get("CUDA_VISIBLE_DEVICES")))


def read_health() -> dict[str, Health]:
    """Of each card that answers, by its UUID."""
    with _session():
        cards = [card for board in _handles() for card in (board, *(_slices(board) or ()))]
        return {_ask("nvmlDeviceGetUUID", card): _health(card) for card in cards}


def is_in_use(gpus: Sequence[Gpu]) -> bool:
    """Whether any process computes on these cards, as far as the driver tells."""
    uuids = {gpu.uuid for gpu in gpus}
    with _session():
        cards = [card for card in _handles() if _ask("nvmlDeviceGetUUID", card) in uuids]
        return any(_ask("nvmlDeviceGetComputeRunningProcesses", card) for card in cards)


@contextlib.contextmanager
def throttle_sensor(gpus: Sequence[Gpu]) -> Iterator[Callable[[], bool | None]]:
    """A function that tells whether any of these cards throttles now, or None if one does not say."""
    with _session():
        handles = {_ask("nvmlDeviceGetUUID", card): card for card in _handles()}
        cards = [handles.get(gpu.uuid) for gpu in gpus]

        def read() -> bool | None:
            reasons = [
                _ask("nvmlDeviceGetCurrentClocksEventReasons", card) if card else None for card in cards
            ]
            return None if None in reasons else any(bits & _THROTTLING for bits in filter(None, reasons))

        yield read


def is_ambiguous() -> bool:
    """Whether our CUDA_VISIBLE_DEVICES may mean other cards to CUDA, which puts the fastest first."""
    words = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or not any(w.strip().isdecimal() for w in words):
        return False
    _, boards = _inventory()
    return len(words) < len(boards) and len({board.whole.name for board in boards}) > 1


def visible(boards: Sequence[Board], devices: str | None) -> tuple[Gpu, ...]:
    """Read the variable as CUDA does: indices or UUID prefixes, up to the first that matches nothing."""
    if devices is None:
        return tuple(card for board in boards for card in board.cards)
    by_uuid: dict[str, tuple[Gpu, ...]] = {gpu.uuid: (gpu,) for board in boards for gpu in board.cards}
    by_uuid |= {board.whole.uuid: board.cards for board in boards}
    chosen: list[Gpu] = []
    for word in map(str.strip, devices.split(",")):
        if word.isdecimal():
            matches = [board.cards for board in boards[int(word) : int(word) + 1]]
        else:
            matches = [cards for uuid, cards in by_uuid.items() if word and uuid.startswith(word)]
        if len(matches) != 1:
            break
        chosen += matches[0][:1]  # Of a divided board, CUDA takes the first slice.
    return tuple(dict.fromkeys(chosen))


def _inventory() -> tuple[str | None, list[Board]]:
    with _session():
        driver = _ask("nvmlSystemGetDriverVersion")
        return driver, [_board(*entry) for entry in enumerate(_handles())]


def _handles() -> list[object]:
    """NVML also counts the cards that a scheduler keeps from us. CUDA does not, so they get no number."""
    indices = range(_ask("nvmlDeviceGetCount") or 0)
    return [card for index in indices if (card := _ask("nvmlDeviceGetHandleByIndex", index)) is not None]


def _slices(board: object) -> list[object] | None:
    current, _pending = _ask("nvmlDeviceGetMigMode", board) or (None, None)
    if current != _MIG_ENABLED:
        return None
    places = range(_ask("nvmlDeviceGetMaxMigDeviceCount", board) or 0)
    found = [_ask("nvmlDeviceGetMigDeviceHandleByIndex", board, place) for place in places]
    return [handle for handle in found if handle is not None]


def _board(index: int, handle: object) -> Board:
    capability = _ask("nvmlDeviceGetCudaComputeCapability", handle)
    unknown = Gpu(
        "a GPU with no name", (capability[0], capability[1]) if capability else None, uuid=str(index)
    )
    whole = _described(handle, unknown)
    if (slices := _slices(handle)) is not None:
        return Board(whole, tuple(_described(part, whole) for part in slices))
    exclusive = _ask("nvmlDeviceGetComputeMode", handle) == _EXCLUSIVE_PROCESS
    return Board(replace(whole, index=index, exclusive=exclusive))


def _described(handle: object, default: Gpu) -> Gpu:
    memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    return replace(
        default,
        name=_ask("nvmlDeviceGetName", handle) or default.name,
        memory_bytes=memory.total if memory else None,
        uuid=_ask("nvmlDeviceGetUUID", handle) or default.uuid,
    )


def _health(handle: object) -> Health:
    memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    counter = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    return Health(memory.used if memory else None, _ask("nvmlDeviceGetTotalEccErrors", handle, *counter))


@contextlib.contextmanager
def _session() -> Iterator[None]:
    """Without a driver, every query inside it goes unanswered."""
    _ask("nvmlInit")
    try:
        yield
    finally:
        _ask("nvmlShutdown")


def _ask(query: str, *arguments: object) -> Any:
    """None if the card, the driver or an older pynvml does not support it."""
    try:
        return getattr(pynvml, query)(*arguments) if hasattr(pynvml, query) else None
    except pynvml.NVMLError:
        return None
