"""Gluon kernels in Triton's interpreter, which has no Gluon of its own.

Layouts never change a value, so they are dropped. Each group of warps is a thread, and a copy lands only
when it is awaited. That checks a kernel's arithmetic, addresses and hand-overs, but not its fences.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module

import numpy as np
import triton
import triton.language as tl

from kernlane_kernels._common import _device_gluon
from kernlane_kernels._common._device import dot

PATIENCE_SECONDS = 120

_turn = threading.Condition()  # held by the one group that runs
_group = threading.local()


def _plain(number):
    return int(number.handle.data.item() if isinstance(number, tl.tensor) else number)


def _tile(array, dtype):
    tile = tl.full(array.shape, 0, tl.float32).to(dtype)
    tile.handle.data = array.copy()
    return tile


class Shared:
    """Some shared memory, or a view of it. What was never written is NaN."""

    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, array.shape

    @classmethod
    def allocate(cls, dtype, shape, layout, value=None):
        storage = tl.full((1,), 0, tl.float32).to(dtype).handle.data.dtype
        array = np.empty([_plain(size) for size in shape], storage)
        array.view(np.uint8)[...] = 0xFF
        shared = cls(array, dtype)
        if value is not None:
            shared.store(value)
        return shared

    def index(self, index):
        return Shared(self.array[_plain(index)], self.dtype)

    def slice(self, start, length, dim=0):
        part = slice(_plain(start), _plain(start) + _plain(length))
        return Shared(self.array[(slice(None),) * dim + (part,)], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def load(self, layout):
        return _tile(self.array, self.dtype)

    def store(self, tile):
        assert (tile.dtype, tile.handle.data.shape) == (self.dtype, self.shape)
        self.array[...] = tile.handle.data


class Barriers:
    """Each holds the number of its phase, which one arrival ends."""

    MBarrierLayout = object

    @staticmethod
    def init(barrier, count):
        assert count == 1
        barrier.array[0] = 0

    @staticmethod
    def arrive(barrier):
        barrier.array[0] += 1
        _turn.notify_all()

    @staticmethod
    def wait(barrier, phase):
        parity, failures = _plain(phase), _group.failures
        _turn.wait_for(lambda: barrier.array[0] % 2 != parity or failures, PATIENCE_SECONDS)
        assert barrier.array[0] % 2 != parity, "the barrier's phase never ends"


class Copies:
    @staticmethod
    def start(target, pointers, mask=True):
        target.array.view(np.uint16)[...] = 0xFFFF
        _group.copies[-1].append((target, tl.load(pointers, mask, 0.0)))

    @staticmethod
    def commit_group():
        _group.copies.append([])

    @staticmethod
    def wait_group(outstanding):
        while len(_group.copies) - 1 > _plain(outstanding):
            for target, tile in _group.copies.pop(0):
                target.store(tile)


def _warp_specialize(groups, warps, registers):
    failures = []

    def run(function, arguments):
        _group.copies, _group.failures = [[]], failures
        with _turn:
            try:
                function(*arguments)
            except Exception as failure:
                failures.append(failure)
                _turn.notify_all()

    with ThreadPoolExecutor(len(groups)) as threads:
        for function, arguments in groups:
            threads.submit(run, function, arguments)
    if failures:
        raise failures[0]


def _transpose_blocks(tile):
    data = tile.handle.data
    return _tile(data.reshape(-1, 8, data.shape[2] // 8, 8).swapaxes(1, 3).reshape(data.shape), tile.dtype)


_INSTRUCTIONS = {
    "movmatrix": _transpose_blocks,
    "prefetch": lambda addresses: None,
    "rcp": lambda tile: 1.0 / tile,
    "shl": lambda tile: tile.to(tl.float32),
}


class Language:
    """Triton's language, but for what only Gluon has."""

    allocate_shared_memory = Shared.allocate
    warp_specialize = staticmethod(_warp_specialize)

    def arange(self, start, end, layout):
        return tl.arange(_plain(start), _plain(end))

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def zeros(self, shape, dtype, layout):
        return tl.full(shape, 0, tl.float32).to(dtype)

    def convert_layout(self, tile, layout, assert_trivial=False):
        return tile

    def inline_asm_elementwise(self, text, constraints, arguments, *_):
        return _INSTRUCTIONS[text.partition(".")[0]](*arguments)

    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)


def _warpgroup_mma(a, b, total, use_acc=True, is_async=False):
    return dot(a, b.load(None), total if use_acc else None)


_STAND_INS = {
    "gl": Language(),
    "mbarrier": Barriers,
    "async_copy": Copies,
    "start_copy": Copies.start,
    "fence_async_shared": lambda: None,
    "mma_v2": dot,
    "warpgroup_mma": _warpgroup_mma,
    "warpgroup_mma_wait": lambda deps: deps[0],
}


@cache
def _interpreted(function):
    """The interpreter knows a constant by the very spelling of its annotation."""
    interpreted = triton.jit(function)
    interpreted.rewrite().__annotations__ = dict.fromkeys(function.__annotations__, "constexpr")
    return interpreted


def simulate(monkeypatch, package, *names):
    """Make the Gluon functions of a package's modules run in the interpreter, and those that all share."""
    modules = [_device_gluon, *(import_module(f"{package}.{name}") for name in names)]
    _group.copies = [[]]
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    for module in modules:
        monkeypatch.setattr(module, "tl", tl, raising=False)  # the interpreter looks for it
        for name, value in list(vars(module).items()):
            if name in _STAND_INS:
                monkeypatch.setattr(module, name, _STAND_INS[name])
            elif isinstance(value, tl.constexpr):
                monkeypatch.setattr(module, name, value.value)
            elif isinstance(value, triton.JITFunction):
                monkeypatch.setattr(module, name, _interpreted(value.fn))
