"""The table of hardware targets and software stacks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernlane.util.errors import UsageError, suggest
from kernlane.util.installation import docker_folder
from kernlane.util.typed_data import parse, read_toml

Rows = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Stack:
    torch: str | None = None
    triton: str | None = None
    min_driver: int = 0
    base: str | None = None
    architectures: tuple[str, ...] = ("x86_64", "aarch64")
    # From the project's root. By default, the files that kernlane ships.
    dockerfile: str | None = None
    lock: str | None = None

    @property
    def pins(self) -> dict[str, str]:
        return {
            name: version for name, version in [("torch", self.torch), ("triton", self.triton)] if version
        }

    def departures(self, versions: Mapping[str, str]) -> tuple[str, ...]:
        """Each version that is not the pinned one. A suffix, as in 2.13.0+cpu, makes no difference."""
        return tuple(
            f"{name} {versions.get(name, 'absent')}, not {pin}"
            for name, pin in self.pins.items()
            if pin not in (versions.get(name), versions.get(name, "").partition("+")[0])
        )


@dataclass(frozen=True)
class Target:
    name: str
    stack: str
    gpu: str | None = None  # Whole words of the card's name: "B200" does not match "NVIDIA GB200".
    capability: tuple[int, int] | None = None
    shared_bytes: int | None = None
    architecture: str | None = None
    labels: tuple[str, ...] = ()
    device_flags: tuple[str, ...] = ()  # For the container engine, in place of those for NVIDIA's cards.
    gfx: str | None = None  # An AMD card's instruction set, in place of `gpu` and `capability`.
    multiprocessors: int = 132  # What a compile check tells the code that asks.

    @property
    def can_compile(self) -> bool:
        return bool(self.gpu or self.gfx)

    @property
    def backend(self) -> str:
        """SGLang's word for the kind of hardware, where we can tell."""
        if self.gfx or any("/dev/kfd" in flag for flag in self.device_flags):
            return "amd"
        return "cuda" if self.has_card else "cpu"

    @property
    def has_card(self) -> bool:
        return bool(self.gpu or self.device_flags)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", self.name):
            raise ValueError("name the target with letters, digits, '.', '_' and '-' only")
        if self.gpu is not None and not self.gpu.strip():
            raise ValueError("gpu must not be empty; give words of the card's name")
        if self.gfx is not None:
            if not (re.fullmatch(r"gfx\d{2,3}[0-9a-f]", self.gfx) and self.shared_bytes):
                raise ValueError('give gfx as in "gfx942", together with shared_bytes')
        elif len({self.gpu is None, self.capability is None, self.shared_bytes is None}) > 1:
            raise ValueError("give gpu, capability and shared_bytes together")


@dataclass(frozen=True)
class TargetTable:
    targets: dict[str, Target] = field(default_factory=dict)
    stacks: dict[str, Stack] = field(default_factory=dict)

    def find(self, name: str) -> Target:
        if target := self.targets.get(name.strip().lower()):
            return target
        raise UsageError(f"unknown target {name!r}; {suggest(name, self.targets)}")

    def stack(self, name: str) -> Stack:
        if name not in self.stacks:
            raise UsageError(f"unknown stack {name!r}; {suggest(name, self.stacks)}")
        return self.stacks[name]

    def aliases(self) -> dict[str, str]:
        """Every target's name and labels, each mapped to the name."""
        labels = {label.lower(): name for name, row in self.targets.items() for label in row.labels}
        return labels | {name: name for name in self.targets}


def load_table(targets: Rows | None = None, stacks: Rows | None = None, where: str = "") -> TargetTable:
    """The built-in table, with a project's rows laid over it key by key."""
    built_in = read_toml(docker_folder() / "targets.toml")
    named = {name: row | {"name": name} for name, row in _overlay(built_in["targets"], targets or {}).items()}
    rows = {"targets": named, "stacks": _overlay_stacks(built_in["stacks"], stacks or {})}
    table = parse(TargetTable, rows, where, strict=True)
    for target in table.targets.values():
        if target.stack not in table.stacks:
            fix = suggest(target.stack, table.stacks)
            raise UsageError(f"{where}.targets.{target.name} names the unknown stack {target.stack!r}; {fix}")
    return table


def _overlay_stacks(base: Rows, changes: Rows) -> Rows:
    """Each torch requires a Triton of its own, so a built-in pin does not outlive its torch."""
    stacks = _overlay(base, changes)
    for name, row in changes.items():
        if "triton" not in row and stacks[name.lower()].get("torch") != base.get(name.lower(), {}).get(
            "torch"
        ):
            stacks[name.lower()].pop("triton", None)
    return stacks


def _overlay(base: Rows, changes: Rows) -> Rows:
    return base | {name.lower(): base.get(name.lower(), {}) | row for name, row in changes.items()}
