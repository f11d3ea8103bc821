import collections
import dataclasses
import enum
from types import SimpleNamespace

import pytest

from kernlane.testing.parameters import parameters_of

Shape = dataclasses.make_dataclass("Shape", ["heads"])


@pytest.mark.parametrize(
    ("value", "spelt"),
    [
        (128, "x=128"),
        ("a\nb", "x=a\\nb"),
        ((1, [None, ""]), "x=(1, (None, ''))"),
        (Shape(4), "x.heads=4"),
        (collections.namedtuple("Tile", "m n")(1, 2), "x.m=1\nx.n=2"),
        ({"shape": Shape(4), "model": object()}, "x.shape={heads: 4}"),
        ({"a=b": 1}, "x={a=b: 1}"),
        (enum.IntEnum("Mode", "FAST").FAST, "x=FAST"),
        (enum, "x=enum"),
        (sorted, "x=sorted"),
        (object(), ""),
        ([object()], ""),
        (10**5000, ""),
    ],
    ids=range(13),
)
def test_a_parameter_is_spelt_the_same_in_every_process_or_not_at_all(value, spelt):
    assert parameters_of(SimpleNamespace(callspec=SimpleNamespace(params={"x": value}))) == spelt
