"""What a run records of each test. One run serves all these tests, with every cache warm where it can be."""

import pytest

from kernlane.selection.reach import Reach
from kernlane.selection.record import read_run


@pytest.fixture(scope="module")
def reaching(recorded):
    reach = Reach(read_run([recorded.root / "out"], "cpu"), recorded.root)

    def tests_at(file, text):
        (line,) = [number for number, line in enumerate(recorded.lines(file), 1) if text in line]
        return [found.test.rpartition("::")[2] for found in reach.tests_at(file, line)]

    return tests_at


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("lib/ops.py", "return x + 1", {"test_add", "test_add_by_name", "check.py"}),
        ("lib/ops.py", "return x * FACTOR", {"test_scale"}),
        ("lib/ops.py", "FACTOR = ", {"test_scale", "test_add_by_name"}),
        ("lib/ops.py", "return 'unused'", set()),
        ("lib/caches.py", "return 'behind lru_cache'", {"test_lru[cold]", "test_lru[warm]"}),
        ("lib/caches.py", "return 'behind a dict'", {"test_dict[cold]", "test_dict[warm]"}),
        ("lib/caches.py", "return 'replayed'", {"test_replay[cold]", "test_replay[warm]"}),
        ("lib/caches.py", "return 'other replay'", {"test_other_replay"}),
        (
            "lib/caches.py",
            "return 'in a fixture'",
            {"test_shared[cold]", "test_shared[warm]", "test_asks_late"},
        ),
        ("lib/loaded.py", "DEPTH = ", {"test_loaded"}),
        ("lib/table.py", "SIZE = ", {"test_imports_by_name[cold]", "test_imports_by_name[warm]"}),
        ("lib/kernels.py", "tl.store(out, shifted", {"test_shift", "test_kernel_by_name[shift]"}),
        ("lib/kernels.py", "tl.store(out, 7", {"test_kernel_by_name[seven]"}),
        ("lib/device.py", "return x + SHIFT", {"test_shift", "test_kernel_by_name[shift]"}),
        ("lib/device.py", "SHIFT = ", {"test_shift", "test_kernel_by_name[shift]"}),
    ],
)
def test_a_line_is_reached_by_the_tests_that_depend_on_it(reaching, file, text, expected):
    assert set(reaching(file, text)) == expected


@pytest.mark.parametrize(
    ("cache", "function"), [("by_default", "first"), ("by_alias", "second"), ("by_alias", "third")]
)
def test_a_cache_is_linked_to_what_filled_it(recorded, cache, function):
    links = read_run([recorded.root / "out"], "cpu").links
    assert f"lib/registry.py::{function}" in links[f"lib/registry.py::{cache}"]


def test_those_that_were_seen_to_call_it_come_first(reaching):
    assert reaching("lib/caches.py", "return 'behind a dict'") == ["test_dict[cold]", "test_dict[warm]"]
