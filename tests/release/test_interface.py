"""Each release's functions, commands and nox sessions are still there, and take what they took."""

import json

import pytest

from pipeline.support.sandbox import REPOSITORY
from release.interface import command_breaks, describe, grammar, parameters, signature_breaks
from release.sample import nox_sessions


@pytest.fixture(scope="module")
def today():
    return describe(REPOSITORY)


@pytest.fixture
def offered(release):
    return json.loads((release / "interface.json").read_text())


@pytest.mark.parametrize(("part", "breaks"), [("functions", signature_breaks), ("commands", command_breaks)])
def test_every_old_call_still_fits(offered, today, part, breaks):
    old, new = offered[part], today[part]
    assert old.keys() - new.keys() == set()
    assert [f"{name}: {problem}" for name in old for problem in breaks(old[name], new[name])] == []


def test_every_nox_session_is_still_there(offered):
    assert "gpu-h100" in offered["sessions"]
    assert set(offered["sessions"]) - set(nox_sessions(REPOSITORY, env=None)) == set()


@pytest.mark.parametrize(
    ("later", "is_break"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, d=0, *, c=2, e=0: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda b, a=1, *, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, b=3, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_which_signatures_count_as_a_break(later, is_break):
    first = parameters(lambda a, b=1, *, c=2: None)
    assert any(signature_breaks(first, parameters(later))) == is_break


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("{a,b}", "{a,b,c}", False),
        ("TARGET", "TARGET [PATH ...]", False),
        ("{a,b}", "{a}", True),
        ("--resume", "--continue", True),
        ("--resume", "--resume DIR", True),
        ("TARGET", "TARGET PATH", True),
        ("[--engine {a,b}]", "--engine {a,b}", True),
    ],
)
def test_which_command_lines_count_as_a_break(old, new, is_break):
    first = "usage: kernlane run [--engine {a,b}] [--resume] TARGET\n\n  --engine {a,b}\n  --resume\n"
    assert any(command_breaks(grammar(first), grammar(first.replace(old, new)))) == is_break
