"""How the compiled kernels differ from those of an earlier revision. All pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kernlane.model.results import CompiledKernel
from kernlane.model.trends import Change, Trend

KernelsByCase = Mapping[str, Sequence[CompiledKernel]]


@dataclass(frozen=True)
class CodeChange:
    """One launch setting of a kernel. A new kernel has no `before`, and one that is gone no `after`."""

    kernel: str
    case: str
    before: CompiledKernel | None = None
    after: CompiledKernel | None = None

    def growth(self) -> tuple[int, int, int]:
        """In spilled bytes, registers and shared bytes, which is the order of their importance."""
        old, new = (
            (k.spilled_bytes, k.registers, k.shared_bytes) if k else (0, 0, 0)
            for k in (self.before, self.after)
        )
        return new[0] - old[0], new[1] - old[1], new[2] - old[2]

    @property
    def has_new_spills(self) -> bool:
        return self.growth()[0] > 0


@dataclass(frozen=True)
class CodeComparison:
    column: str
    against: str
    changes: tuple[CodeChange, ...] = ()
    fail_new_spills: bool = False
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def by_kernel(self) -> list[tuple[CodeChange, int]]:
        """For each kernel, the setting that grew most and the number that changed. The worst come first."""
        groups = defaultdict(list)
        for change in self.changes:
            groups[change.kernel].append(change)
        worst = [(max(group, key=CodeChange.growth), len(group)) for _, group in sorted(groups.items())]
        return sorted(worst, key=lambda pair: pair[0].growth(), reverse=True)

    def new_spills(self) -> Iterator[Change]:
        for change, _ in self.by_kernel():
            if change.after and change.has_new_spills:
                before = change.before.spilled_bytes if change.before else 0
                detail = (
                    f"spills {change.after.spilled_bytes:,} bytes in {change.case}, "
                    f"where {self.against} spilled {before:,}"
                )
                yield Change(Trend.NEW_SPILLS, self.column, change.kernel, detail, self.fail_new_spills)


def code_changes(before: KernelsByCase, after: KernelsByCase) -> tuple[CodeChange, ...]:
    """Each case is held against itself. A kernel that is new to a case is held against all its other uses."""
    anywhere = defaultdict(list)
    for kernel in (kernel for kernels in before.values() for kernel in kernels):
        anywhere[kernel.name].append(kernel)
    changes: dict[tuple[CompiledKernel | None, CompiledKernel | None], CodeChange] = {}
    for case, kernels in sorted(after.items()):
        for new in kernels:
            olds = [old for old in before.get(case, ()) if old.name == new.name] or anywhere[new.name]
            if not any(_is_same(old, new) for old in olds):
                old = _forerunner(new, olds, kernels)
                changes.setdefault((old, new), CodeChange(new.name, case, old, new))
    remaining = {kernel.name for kernels in after.values() for kernel in kernels}
    for case, kernels in sorted(before.items()):
        for old in kernels:
            if old.name not in remaining:
                changes.setdefault((old, None), CodeChange(old.name, case, old))
    return tuple(changes.values())


def _forerunner(
    new: CompiledKernel, olds: Sequence[CompiledKernel], kept: Sequence[CompiledKernel]
) -> CompiledKernel | None:
    """The same setting if there is one, and otherwise one that has gone, as when a block size is changed."""

    def likeness(old: CompiledKernel) -> tuple[bool, bool, int]:
        return old.setting == new.setting, not any(_is_same(old, k) for k in kept), old.spilled_bytes

    return max(olds, key=likeness, default=None)


def _is_same(old: CompiledKernel, new: CompiledKernel) -> bool:
    if not old.code:  # The first release did not record it.
        return old == replace(new, code="")
    return (old.code, old.shared_bytes) == (new.code, new.shared_bytes)
