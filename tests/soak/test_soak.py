"""A few rounds of the soak: each process is killed, and each signal is sent."""

import pytest

from soak.rounds import play


@pytest.mark.parametrize("number", [0, 1, 7, 10])
def test_a_killed_run_resumes_and_loses_nothing(number):
    assert play(0, number).faults == []
