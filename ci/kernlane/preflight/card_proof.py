"""Check that the probe could use the very cards that were meant, or skips could make a GPU column green."""

from collections.abc import Callable
from dataclasses import replace

from kernlane.config.targets import Stack
from kernlane.contract.messages import Environment
from kernlane.model.hardware import Gpu, Machine, usable_together
from kernlane.util.errors import CannotRunError
from kernlane.util.text import say


def prove_cards(
    machine: Machine, stack: Stack, probe: Callable[[tuple[Gpu, ...]], Environment]
) -> tuple[Machine, Environment]:
    """The machine as the tests will see it, and all else that the probe found."""
    cards = usable_together(machine.gpus)
    environment = probe(cards)
    if not cards:
        return machine, environment
    if any(gpu.index is not None for gpu in cards) and _are_others(environment.gpus, cards):
        by_uuid = replace(machine, gpus=tuple(replace(gpu, index=None) for gpu in machine.gpus))
        proved = prove_cards(by_uuid, stack, probe)
        say("warning: CUDA numbers the cards otherwise than NVML, so CUDA_VISIBLE_DEVICES holds their UUIDs")
        return proved
    # Where torch cannot be imported, the probe asks NVIDIA's driver, and so learns no CUDA version.
    by_driver = bool(machine.driver and environment.gpus) and "cuda" not in environment.versions
    seen = _require_cards(environment, cards, lacks_torch=by_driver and bool(stack.torch))
    if cards[0].is_slice:
        return machine, environment
    gpus = [
        replace(gpu, name=it.name, capability=it.capability, memory_bytes=gpu.memory_bytes or it.memory_bytes)
        for gpu, it in zip(cards, seen, strict=True)
    ]
    return replace(machine, gpus=tuple(gpus)), environment


def _are_others(seen: tuple[Gpu, ...] | None, cards: tuple[Gpu, ...]) -> bool:
    """CUDA gives a UUID without NVML's prefix, and torch before 2.5 gives none."""
    return seen is not None and (
        len(seen) != len(cards)
        or not all(card.uuid.endswith(it.uuid) for card, it in zip(cards, seen, strict=True))
    )


def _require_cards(environment: Environment, cards: tuple[Gpu, ...], *, lacks_torch: bool) -> tuple[Gpu, ...]:
    torch, name = environment.versions.get("torch"), cards[0].name
    if environment.gpus is None or lacks_torch:
        raise CannotRunError(
            f"the tests' Python cannot import torch, so nothing shows that they can use the {name}; "
            "install a build of torch for that card, or run them in the stack's image"
        )
    if len(environment.gpus) != len(cards):
        sees = f"sees {len(environment.gpus)} of the driver's {len(cards)} {name}"
        if torch:
            raise CannotRunError(f"torch {torch} {sees}; install a CUDA build of torch that suits the driver")
        raise CannotRunError(f"CUDA {sees}; check how the cards are passed to the tests")
    return environment.gpus
