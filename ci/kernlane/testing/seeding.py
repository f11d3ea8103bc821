"""The conditions that every test and script runs under: seeded generators and NaN-filled fresh buffers."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Generator, Iterator
from types import ModuleType
from typing import Any

import pytest

from kernlane.testing import internals
from kernlane.testing.after_import import AfterImport

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}


@contextlib.contextmanager
def conditions(seed: int, name: str, *, nan_fill: bool = False) -> Iterator[None]:
    """Seed Python, NumPy and torch from the run's seed and `name`, without importing the last two."""
    number = _seed_loaded(seed, name)
    with contextlib.ExitStack() as stack:

        def prepare(module: ModuleType) -> None:
            getattr(module, _SEEDERS[module.__name__])(number)
            if nan_fill and module.__name__ == "torch":
                stack.enter_context(_nan_fill())

        if nan_fill and "torch" in sys.modules:
            stack.enter_context(_nan_fill())
        stack.enter_context(AfterImport(set(_SEEDERS) - set(sys.modules), prepare))
        yield


def _seed_loaded(seed: int, name: str) -> int:
    number = int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode(errors="replace")).digest()[:4])
    random.seed(number)
    for module, seeder in _SEEDERS.items():
        if loaded := sys.modules.get(module):
            getattr(loaded, seeder)(number)
    return number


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
