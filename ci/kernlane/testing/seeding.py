"""The conditions that every test and script runs under: seeded generators and NaN-filled fresh buffers."""

import contextlib
import functools
import hashlib
import os
import random
from collections.abc import Callable, Generator, Iterator
from types import ModuleType
from typing import Any

import pytest

from kernlane.testing import internals
from kernlane.testing.after_import import after_import, imported

# What each open `conditions` does to a library that is imported inside it, outermost first.
_on_import: list[Callable[[ModuleType], None]] = []


@contextlib.contextmanager
def conditions(seed: int, name: str, *, nan_fill: bool = False) -> Iterator[None]:
    """Seed Python, NumPy and torch from the run's seed and `name`, without importing the last two."""
    _watch_imports()
    number = _seed_loaded(seed, name)
    with contextlib.ExitStack() as stack:

        def prepare(module: ModuleType) -> None:
            _SEEDERS[module.__name__](module, number)
            if nan_fill and module.__name__ == "torch":
                stack.enter_context(_nan_fill())

        if nan_fill and imported("torch"):
            stack.enter_context(_nan_fill())
        _on_import.append(prepare)
        stack.callback(_on_import.pop)
        yield


@functools.cache
def _watch_imports() -> None:
    def prepare(module: ModuleType) -> None:
        for action in _on_import:
            action(module)

    for name in _SEEDERS:
        after_import(name, prepare)


def _seed_loaded(seed: int, name: str) -> int:
    number = int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode(errors="replace")).digest()[:4])
    random.seed(number)
    for module, seeder in _SEEDERS.items():
        if loaded := imported(module):
            seeder(loaded, number)
    return number


def _seed_torch(torch: ModuleType, number: int) -> None:
    """`torch.manual_seed` takes milliseconds, to note the stack for each kind of card that is not in use."""
    kind = _accelerator(torch)
    if kind in (None, "cuda"):
        torch.default_generator.manual_seed(number)
    if kind == "cuda":
        torch.cuda.manual_seed_all(number)
    elif kind:
        torch.manual_seed(number)


@functools.cache
def _accelerator(torch: ModuleType) -> str | None:
    """The kind of card that this build of torch is for, unless the run has hidden them all."""
    if not hasattr(torch, "accelerator"):
        return "unknown"
    try:
        kind: str | None = getattr(torch.accelerator.current_accelerator(), "type", None)
    except RuntimeError:  # Before torch 2.7, this meant none.
        return "unknown"
    return (
        None
        if kind == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") == "" and not torch.version.hip
        else kind
    )


_SEEDERS: dict[str, Callable[[ModuleType, int], None]] = {
    "numpy.random": lambda module, number: module.seed(number),
    "torch": _seed_torch,
}


def _nan_fill() -> contextlib.AbstractContextManager[Any]:
    from kernlane.testing.nan_fill import NanFill

    return NanFill()


class Conditions:
    """Makes each test's inputs depend on its id alone, and not on what ran before it."""

    def __init__(self, seed: int, *, nan_fill: bool) -> None:
        self._seed = seed
        self._nan_fill = nan_fill
        self._test = ""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        with conditions(self._seed, collector.nodeid):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._test = item.nodeid
        with conditions(self._seed, item.nodeid, nan_fill=self._nan_fill):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        """A shared fixture is built by whichever test comes first, so it gets a seed of its own."""
        if request.scope == "function":
            return (yield)
        name = f"{request.node.nodeid}:{request.fixturename}:{internals.parameter_index(request)}"
        try:
            with conditions(self._seed, name):
                return (yield)
        finally:
            _seed_loaded(self._seed, self._test)
