"""What a run of `kernlane mutate` found, arranged for its reports. All pure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kernlane.model.matrix import Verdict
from kernlane.mutation.mutant import Fate, Mutant, Outcome
from kernlane.mutation.scope import Scope
from kernlane.util.text import counted

COUNTED = (Fate.CAUGHT, Fate.SURVIVED, Fate.ACCEPTED, Fate.UNREACHED)


class Tally(Counter[Fate]):
    @property
    def score(self) -> float | None:
        """The share that was caught, of the mutants that a test reached and nobody has accepted."""
        tried = self[Fate.CAUGHT] + self[Fate.SURVIVED]
        return self[Fate.CAUGHT] / tried if tried else None

    @property
    def percent(self) -> str:
        """Rounded down, so that 100% means no survivor."""
        tried = self[Fate.CAUGHT] + self[Fate.SURVIVED]
        return f"{100 * self[Fate.CAUGHT] // tried}%" if tried else "-"


@dataclass(frozen=True)
class Findings:
    scope: Scope
    outcomes: Mapping[Mutant, Outcome] = field(default_factory=dict)
    sites: int = 0  # The mutants that there were to choose from.
    notes: tuple[str, ...] = ()
    problem: str = ""  # Why the run is incomplete.

    @property
    def tally(self) -> Tally:
        return Tally(outcome.state for outcome in self.outcomes.values())

    @property
    def verdict(self) -> Verdict:
        if self.problem:
            return Verdict.INCOMPLETE
        return Verdict.RED if self.tally[Fate.SURVIVED] else Verdict.GREEN

    @property
    def totals(self) -> str:
        tally, options = self.tally, self.scope.options
        counts = ", ".join(f"{tally[fate]:,} {fate}" for fate in (*COUNTED, Fate.NOT_COMPILED) if tally[fate])
        shard = f", in shard {options.shard} of {options.shards}" if options.shard else ""
        score = "" if tally.score is None else f"score {tally.percent}: "
        return f"{score}{counts or 'none tried'}, of {counted(self.sites, 'mutant')}{shard}"

    def having(self, *fates: Fate) -> list[tuple[Mutant, Outcome]]:
        """In the order of the source."""
        pairs = (pair for pair in self.outcomes.items() if pair[1].state in fates)
        return sorted(pairs, key=lambda pair: (pair[0].file, pair[0].line, pair[0].change))

    def by_kernel(self) -> dict[tuple[str, str], Tally]:
        """By file and function."""
        tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
        for mutant, outcome in self.having(*COUNTED):
            tallies[mutant.file, mutant.function][outcome.state] += 1
        return tallies

    def unreached(self) -> list[tuple[str, str, str]]:
        """A file, its lines, and the reason that they share."""
        lines = defaultdict(list)
        for mutant, outcome in self.having(Fate.UNREACHED):
            lines[mutant.file, outcome.reason].append(str(mutant.line))
        return [(file, ", ".join(dict.fromkeys(each)), reason) for (file, reason), each in lines.items()]


def diff_of(mutant: Mutant) -> list[str]:
    """Without the indentation that all its lines share."""
    sides = {"-": mutant.before.split("\n"), "+": mutant.after.split("\n")}
    margin = _margin(line for lines in sides.values() for line in lines)
    return [f"{sign} {line[margin:]}" for sign, lines in sides.items() for line in lines if line.strip()]


def _margin(lines: Iterable[str]) -> int:
    return min(len(line) - len(line.lstrip()) for line in lines if line.strip())
