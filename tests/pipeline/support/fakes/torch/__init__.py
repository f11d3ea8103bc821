"""As much of torch as the pipeline touches, on the machine described in FAKE_MACHINE.

A test sets `cuda.fault` or `cuda.peak` to play a kernel's part, or calls `cuda.spend` to take its time.
"""

import contextlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

__version__ = "2.11.0+fake"
version = SimpleNamespace(cuda="13.0")


class OutOfMemoryError(RuntimeError):
    pass


def manual_seed(seed):
    pass


def ones(size, device):
    if error := json.loads(os.environ["FAKE_MACHINE"])["cards"][0].get("error"):
        raise RuntimeError(error)


class _Tensor:
    """The card copies 2 TB/s, and multiplies at 500 TFLOP/s."""

    def __init__(self, *shape, **_):
        self.length, self.nbytes = shape[0], 4 * shape[0]

    def zero_(self):
        cuda.spend(80)

    def copy_(self, source):
        cuda.spend(2 * source.nbytes / 2e6)

    def __matmul__(self, other):
        cuda.spend(2 * self.length**3 / 5e8)


empty = randn = _Tensor
int32 = float16 = None


class _Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = cuda.clock

    def elapsed_time(self, end):
        return (end.time - self.time) / 1000


class _Graph:
    microseconds = 0

    def replay(self):
        cuda.spend(self.microseconds)


class _Cuda:
    fault = None
    peak = 0
    clock = 0
    Event, CUDAGraph = _Event, _Graph

    def spend(self, microseconds):
        self.clock += microseconds

    @contextlib.contextmanager
    def graph(self, graph):
        start = self.clock
        yield
        graph.microseconds, self.clock = self.clock - start, start

    def _cards(self):
        cards = json.loads(os.environ["FAKE_MACHINE"])["cards"]
        cards = [card | {"uuid": str(i)} for i, card in enumerate(cards) if not card.get("forbidden")]
        if Path("/cards").is_dir():  # In a container, the stand-ins for NVIDIA's toolkit list its cards here.
            cards = [card for card in cards if Path(f"/cards/GPU-{card['uuid']}").exists()]
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            cards.sort(key=lambda card: card["capability"], reverse=True)
        names = {str(card.get("cuda_number", i)): card for i, card in enumerate(cards)}
        names |= {f"GPU-{card['uuid']}": card for card in cards}
        words = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        if words[0].startswith("MIG-"):  # A process gets one slice.
            words = [f"GPU-{words[0][4]}"]
        return [names[word] for word in words if word in names and names[word].get("usable", True)]

    def is_available(self):
        return bool(self._cards())

    is_initialized = is_available

    def device_count(self):
        return len(self._cards())

    def current_device(self):
        return 0

    def get_device_properties(self, index):
        card = self._cards()[index]
        major, minor = card["capability"]
        return SimpleNamespace(
            name=card["name"],
            major=major,
            minor=minor,
            total_memory=card.get("memory", 2**37),
            uuid=card["uuid"],
        )

    def synchronize(self, device=None):
        if self.fault:
            raise RuntimeError(self.fault)

    def max_memory_allocated(self, device):
        return self.peak

    memory_allocated = memory_reserved = max_memory_reserved = max_memory_allocated

    def empty_cache(self):
        pass

    def reset_peak_memory_stats(self, device):
        self.peak = 0


cuda = _Cuda()
