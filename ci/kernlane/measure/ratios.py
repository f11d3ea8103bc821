"""From the times of two revisions in several rounds to a verdict. All pure.

Each round times both in new processes. Two processes differ by more than the calls within one do, by where
their memory lies and what their autotuner chose. So a round counts as one observation.
"""

import math
import statistics
from collections.abc import Sequence

from kernlane.model.timings import Pace, Ratio

Round = tuple[float, float]  # The base's time, and the change's.

LEAST_ROUNDS, _ROUNDS_FOR_ALARM, MOST_ROUNDS = 3, 5, 8
# Student's t for a two-sided 99% interval, by the number of rounds.
_T = {3: 9.925, 4: 5.841, 5: 4.604, 6: 4.032, 7: 3.707, 8: 3.499}


def ratio_of(rounds: Sequence[Round], threshold_percent: float) -> Ratio:
    logs = [math.log(after / before) for before, after in rounds]
    middle, reach = statistics.fmean(logs), _T[len(logs)] * statistics.stdev(logs) / math.sqrt(len(logs))
    ratio, low, high = (math.exp(log) for log in (middle, middle - reach, middle + reach))
    limit = 1 + threshold_percent / 100
    if ratio > limit and low > 1:
        pace = Pace.SLOWER
    elif ratio < 1 / limit and high < 1:
        pace = Pace.FASTER
    else:
        pace = Pace.SAME if high <= limit else Pace.UNCLEAR
    before, after = (statistics.geometric_mean(times) for times in zip(*rounds, strict=True))
    return Ratio(before, after, ratio, low, high, len(rounds), pace)


def is_settled(rounds: Sequence[Round], threshold_percent: float) -> bool:
    """Whether more rounds would be wasted. To stop early, the whole interval must lie on one side."""
    if len(rounds) < LEAST_ROUNDS:
        return False
    ratio, limit = ratio_of(rounds, threshold_percent), 1 + threshold_percent / 100
    return ratio.high <= limit or (ratio.low > limit and len(rounds) >= _ROUNDS_FOR_ALARM)
