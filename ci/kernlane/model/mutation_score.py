"""The part of `mutants.json` that a matrix shows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from kernlane.config.columns import mutate_job
from kernlane.model.trends import Change, Trend


@dataclass(frozen=True)
class TriedMutant:
    id: str
    file: str
    line: int
    kernel: str
    kind: str
    state: str


@dataclass(frozen=True)
class MutationScore:
    target: str
    totals: str
    mutants: tuple[TriedMutant, ...]
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def job(self) -> str:
        return mutate_job(self.target)

    def survivors(self) -> Iterator[Change]:
        """One for each kernel that has any."""
        by_kernel = defaultdict(list)
        for mutant in self.mutants:
            if mutant.state == "survived":
                by_kernel[f"{mutant.file}::{mutant.kernel}"].append(mutant)
        for kernel, mutants in by_kernel.items():
            detail = "; ".join(f"{each.kind} at line {each.line} ({each.id})" for each in mutants)
            yield Change(Trend.SURVIVORS, self.job, kernel, detail, is_bad=True)
