"""The verdict on a row, from simulated rounds."""

import math
import random
from collections import Counter

import pytest

from kernlane.measure.ratios import MOST_ROUNDS, is_settled, ratio_of
from kernlane.model.timings import Pace


def verdicts(slowdown, noise, trials=1000):
    draw, found = random.Random(0), Counter()
    for _ in range(trials):
        rounds = []
        while len(rounds) < MOST_ROUNDS and not is_settled(rounds, 3):
            rounds.append((draw.lognormvariate(4, noise), slowdown * draw.lognormvariate(4, noise)))
        found[ratio_of(rounds, 3).verdict] += 1 / trials
    return found


def test_the_interval_is_students():
    ratio = ratio_of([(1, math.exp(log)) for log in (0.1, 0.2, 0.3, 0.4)], 3)
    assert [math.log(x) for x in (ratio.low, ratio.ratio, ratio.high)] == pytest.approx(
        [-0.12703, 0.25, 0.62703], abs=1e-4
    )
    assert ratio.verdict is Pace.UNCLEAR


@pytest.mark.parametrize(("noise", "most"), [(0.003, 0), (0.01, 0), (0.1, 0.015)])
def test_noise_alone_seldom_raises_an_alarm(noise, most):
    assert verdicts(1, noise)[Pace.SLOWER] <= most


def test_a_slowdown_of_five_percent_is_caught_in_one_percent_of_noise():
    assert verdicts(1.05, 0.01)[Pace.SLOWER] > 0.99


def test_a_slowdown_that_noise_hides_is_not_called_harmless():
    assert verdicts(1.05, 0.1)[Pace.SAME] < 0.02
