"""Give benchmarks their turns on a card, and keep only the samples that it took at full speed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from kernlane.contract.allotment import Lane
from kernlane.contract.messages import BenchJob, BenchStage
from kernlane.measure.starts import run_cases
from kernlane.model.plan import Case
from kernlane.model.results import Result
from kernlane.model.samples import CallTimes, MeasuredRow
from kernlane.preflight.nvml import is_in_use
from kernlane.preflight.throttling import Throttling, watch_throttling
from kernlane.run.launcher import Launcher

_LEAST_SAMPLES = 3
# How long a benchmark idles after a sample, in lengths of that sample, once it has throttled so often.
RESTS = (0, 4, 16)


class Timekeeper:
    """One for each `kernlane bench`, while that holds the card.

    Each call of `turn` times some cases in a new process. A call that is left with too few samples keeps
    none, and its case rests for longer in every later turn, of either revision.
    """

    def __init__(self, lane: Lane, folder: Path) -> None:
        self._lane = lane
        self._folder = folder
        self._throttled_turns = Counter[str]()  # By case.
        self.dropped = Counter[str]()  # Samples, by row.
        self.was_blind = False  # The card did not say whether it throttled.
        self.had_company = False  # Another program was on the card as a turn began.

    def turn(
        self, launcher: Launcher, cases: Sequence[Case], stage: BenchStage, *, peers: bool = False
    ) -> dict[str, Result]:
        rests = {case: RESTS[min(count, len(RESTS) - 1)] for case, count in self._throttled_turns.items()}
        launcher = replace(launcher, job=replace(launcher.job, bench=BenchJob(stage, peers, dict(rests))))
        self.had_company |= bool(self._lane.gpus) and is_in_use(self._lane.gpus)
        with watch_throttling(self._lane.gpus) as throttling:
            results = run_cases(launcher, cases, self._lane, self._folder)
        self.was_blind |= throttling.is_blind
        for test, result in results.items():
            rows = tuple(self._cleaned(row, throttling) for row in result.measured)
            results[test] = replace(result, measured=rows)
            if result.state.is_pass and not has_times(rows):
                self._throttled_turns[test] += 1
        return results

    def _cleaned(self, row: MeasuredRow, throttling: Throttling) -> MeasuredRow:
        def cleaned(times: CallTimes) -> CallTimes:
            kept = tuple(s for s in times.samples if not throttling.happened(s.start, s.end))
            self.dropped[row.name] += len(times.samples) - len(kept)
            return replace(times, samples=kept if len(kept) >= _LEAST_SAMPLES else ())

        return replace(row, ours=cleaned(row.ours), peers={n: cleaned(t) for n, t in row.peers.items()})


def has_times(rows: Iterable[MeasuredRow]) -> bool:
    return all(times.samples for row in rows for times in (row.ours, *row.peers.values()))
