"""As much of torch as the pipeline touches, on the machine described in FAKE_MACHINE.

A test sets `cuda.fault` or `cuda.peak` to play a kernel's part.
"""

import json
import os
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


class _Cuda:
    fault = None
    peak = 0

    def _cards(self):
        cards = json.loads(os.environ["FAKE_MACHINE"])["cards"]
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return [
            card
            for i, card in enumerate(cards)
            if {f"GPU-{i}", str(i)} & set(visible) and card.get("usable", True)
        ]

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
            name=card["name"], major=major, minor=minor, total_memory=card.get("memory", 2**37)
        )

    def synchronize(self, device=None):
        if self.fault:
            raise RuntimeError(self.fault)

    def max_memory_allocated(self, device):
        return self.peak

    memory_reserved = max_memory_reserved = max_memory_allocated

    def empty_cache(self):
        pass

    def reset_peak_memory_stats(self, device):
        self.peak = 0


cuda = _Cuda()
