import os

from answer import ANSWER


def test_answer():
    assert ANSWER == 42


def test_crash_on_a_wrong_answer():
    if ANSWER != 42:
        os._exit(7)


def test_known_failure():
    assert ANSWER == 0
