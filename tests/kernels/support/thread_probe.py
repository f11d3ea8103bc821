"""What a card's threads could get wrong within one program, found in the interpreter, which has none.

A race between warps is seldom lost, so even a crowded card rarely shows one.
"""

import numpy as np
import pytest
from triton.runtime.interpreter import InterpreterBuilder

ADDRESS_BITS = np.uint64(2**48 - 1)  # the bounds check keeps a tag above these
BF16_NAN = 0x7FC0  # NumPy holds bf16 as integers


class Threads:
    """Between two barriers, no element may be stored twice, and no `shared` one both loaded and stored.

    A masked lane that is given no value is NaN, since on a card it may be anything.
    """

    def __init__(self, monkeypatch):
        self.shared = []
        self._forget()
        for name, before in {
            "set_grid_idx": self._forget,
            "create_barrier": self._forget,
            "create_masked_store": self._store,
        }.items():
            monkeypatch.setattr(
                InterpreterBuilder, name, _preceded(getattr(InterpreterBuilder, name), before)
            )
        load = InterpreterBuilder.create_masked_load
        monkeypatch.setattr(InterpreterBuilder, "create_masked_load", lambda *call: self._load(load, *call))

    def _forget(self, *_):
        self._loaded, self._stored = set(), set()

    def _load(self, load, builder, pointers, mask, other, *options):
        places = self._among_shared(_addresses(pointers, mask))
        _forbid(places & self._stored, "a load follows a store of the same element")
        self._loaded |= places
        result = load(builder, pointers, mask, other, *options)
        if other is None and result.dtype.is_floating():
            result.data[~_lanes(pointers, mask)] = BF16_NAN if result.dtype.is_bf16() else np.nan
        return result

    def _store(self, pointers, values, mask, *_):
        places = _addresses(pointers, mask)
        _forbid(len(set(places) - self._stored) < len(places), "an element is stored twice")
        _forbid(self._loaded.intersection(places), "a store follows a load of the same element")
        self._stored.update(places)

    def _among_shared(self, places):
        storages = [tensor.untyped_storage() for tensor in self.shared]
        return {at for at in places for s in storages if 0 <= at - s.data_ptr() < s.nbytes()}


def _forbid(happened, what):
    if happened:  # The interpreter would wrap an assertion, as it does the compiler's own.
        pytest.fail(f"{what}, with no barrier between")


def _lanes(pointers, mask):
    return np.broadcast_to(mask.data.astype(bool), pointers.data.shape)


def _addresses(pointers, mask):
    return (pointers.data[_lanes(pointers, mask)] & ADDRESS_BITS).tolist()


def _preceded(method, before):
    def both(builder, *arguments):
        before(*arguments)
        return method(builder, *arguments)

    return both
