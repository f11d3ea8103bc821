"""Time two revisions in turns, until each row's verdict is settled."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from kernlane.contract.messages import BenchStage
from kernlane.measure.base import Base
from kernlane.measure.ratios import LEAST_ROUNDS, MOST_ROUNDS, Round, is_settled, ratio_of
from kernlane.measure.sheet import Row, typical_time
from kernlane.measure.timekeeper import Timekeeper
from kernlane.model.plan import Case
from kernlane.model.results import Result, holders
from kernlane.run.launcher import Launcher
from kernlane.util.text import counted, first_line, say

_NEW = "it is new"


def compare_in_rounds(
    keeper: Timekeeper, head: Launcher, base: Base, rows: Mapping[Case, Sequence[Row]], threshold: float
) -> list[str]:
    """Give each row its ratio, or the reason that it has none. Returns the problems that rule out green."""
    theirs, rounds = {case.id: case for case in base.cases}, defaultdict[str, list[Round]](list)
    problems = []

    def give_up(row: Row, why: str, *, is_problem: bool = True) -> None:
        row.not_compared = why
        if is_problem:
            problems.append(f"{row.name} was not compared: {why}")

    def is_open(row: Row) -> bool:
        return not (row.not_compared or is_settled(rounds[row.name], threshold))

    def take(row: Row, before: Result, after: Result) -> None:
        pair = [next((r for r in result.measured if r.name == row.name), None) for result in (before, after)]
        if not after.state.is_pass:
            give_up(row, _why(after))
        elif not before.state.is_pass:
            give_up(row, f"at the base, {_why(before)}")
        elif not (pair[0] and pair[1]):
            give_up(row, _NEW, is_problem=False)
        elif pair[0].ours.samples and pair[1].ours.samples:
            mean = pair[1].mean
            rounds[row.name].append((typical_time(pair[0].ours, mean), typical_time(pair[1].ours, mean)))

    for case in (case for case in rows if case.id not in theirs):
        faults = [f for f in base.faults if f.id in holders([case.id]) or f.id.startswith("(")]
        for row in rows[case]:
            give_up(row, f"at the base, {_why(faults[0])}" if faults else _NEW, is_problem=bool(faults))
    for number in range(1, MOST_ROUNDS + 1):
        if not (cases := [case for case in rows if any(map(is_open, rows[case]))]):
            break
        say(f"round {number}: {counted(len(cases), 'benchmark')} to compare")
        sides = {"base": (base.launcher, [theirs[case.id] for case in cases]), "head": (head, cases)}
        # Each goes first in every other round, so that a drift of the card falls on both alike.
        order = sorted(sides, reverse=number % 2 == 0)
        results = {side: keeper.turn(*sides[side], BenchStage.COMPARE) for side in order}
        for case in cases:
            for row in filter(is_open, rows[case]):
                take(row, results["base"][case.id], results["head"][case.id])
    for row in (row for group in rows.values() for row in group if not row.not_compared):
        if len(rounds[row.name]) < LEAST_ROUNDS:
            give_up(row, "the card throttled in too many rounds")
        else:
            row.against = ratio_of(rounds[row.name], threshold)
    return problems


def _why(result: Result) -> str:
    return f"{result.state}: {first_line(result.message)}"
