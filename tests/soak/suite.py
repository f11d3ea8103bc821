"""The tests that a round runs. They keep a diary, which says what really ran, whatever kernlane stored."""

import os
import subprocess
import time
from pathlib import Path

import pytest

ROUND = Path(os.environ["SOAK_ROUND"])


def note(what, number):
    with (ROUND / "diary").open("a") as diary:
        diary.write(f"{os.getpid()} {what} {number}\n")


@pytest.mark.parametrize("number", range(int(os.environ["SOAK_TESTS"])))
def test_it(number):
    note("began", number)
    if number % 4 == 0:
        subprocess.Popen(["sleep", "600"], start_new_session=True)
    time.sleep(0.03)
    # It fails only once, so a run that loses this result turns green.
    if (planted := ROUND / f"fail-{number}").exists():
        planted.unlink()
        note("failed", number)
        pytest.fail("planted")
    note("passed", number)
