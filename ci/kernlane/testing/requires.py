"""The `requires` marker: what a test needs, and the declared skip where that is lacking."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pytest

from kernlane.model.hardware import GIB, Gpu, dotted
from kernlane.util.errors import UsageError
from kernlane.util.typed_data import parse

MARKER = (
    "requires(gpu=True, capability=(9, 0), memory_gib=40, gpus=2, caching_allocator=True, ranks=2): "
    "skip, with the reason, where the hardware is lacking; with ranks, run under torch.distributed"
)
SKIP_IS_DECLARED = pytest.StashKey[bool]()


@dataclass(frozen=True)
class Needs:
    gpu: bool = False
    capability: tuple[int, int] | None = None
    memory_gib: float = 0
    gpus: int = 0
    caching_allocator: bool = False
    ranks: int = 0

    def __post_init__(self) -> None:
        if self.ranks < 0:
            raise ValueError(f"ranks must be 1 or more, not {self.ranks}")

    @property
    def cards(self) -> int:
        """How many GPUs it takes, where there are any."""
        return max(self.gpus, self.ranks)

    def unmet(self, gpus: Sequence[Gpu]) -> str | None:
        if not gpus:
            return None if self == Needs(ranks=self.ranks) else "needs a GPU"
        card = gpus[0]
        if len(gpus) < self.cards:
            return f"needs {self.cards} GPUs, found {len(gpus)}"
        if self.capability and card.capability and card.capability < self.capability:
            return f"needs compute capability {dotted(self.capability)}, found {dotted(card.capability)}"
        if card.memory_bytes and card.memory_bytes < self.memory_gib * GIB:
            return f"needs {self.memory_gib:g} GiB of GPU memory, found {card.memory_bytes / GIB:.1f}"
        if self.caching_allocator and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            return "needs torch's caching allocator, which is turned off"
        return None


_KEYWORDS = {field.name for field in dataclasses.fields(Needs)}


def needs_of(item: pytest.Item, *, strict: bool) -> list[Needs]:
    """The item's markers that ask for something.

    Other projects have a `requires` marker of their own. One with positional arguments is left alone,
    and unless `strict`, so is one with none of our keywords.
    """
    marks = [m for m in item.iter_markers("requires") if not m.args and (strict or _KEYWORDS & set(m.kwargs))]
    needs = [parse(Needs, dict(mark.kwargs), f"{item.nodeid}: requires", strict=True) for mark in marks]
    return [need for need in needs if need != Needs()]


def time_limit(item: pytest.Item, usual: float) -> float:
    """The `timeout` marker can only raise it."""
    mark = item.get_closest_marker("timeout")
    asked = (mark.args[0] if mark.args else mark.kwargs.get("timeout")) if mark else None
    return max(usual, float(asked or 0))


class Requirements:
    """Skips each test whose needs are not met."""

    def __init__(self, find_gpus: Callable[[], Sequence[Gpu]], *, strict: bool) -> None:
        self._find_gpus = find_gpus
        self._strict = strict

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            needs = needs_of(item, strict=self._strict)
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        for need in needs:
            if reason := need.unmet(self._find_gpus()):
                item.stash[SKIP_IS_DECLARED] = True
                pytest.skip(reason)
