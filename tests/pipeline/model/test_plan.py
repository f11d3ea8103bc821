"""Properties of planning."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernlane.contract.allotment import divide_machine, queue_order
from kernlane.model.hardware import GIB, Gpu, Machine
from kernlane.model.plan import Case, Plan, balance

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
costs = st.tuples(st.integers(0, 1000), st.integers(0, 70).map(lambda gib: gib * GIB))
suites = st.lists(costs, max_size=40).map(
    lambda costs: [Case(f"test_{n}", seconds, gpu_bytes=peak) for n, (seconds, peak) in enumerate(costs)]
)


def ids(groups):
    return sorted(case.id for group in groups for case in group)


@seeded
@given(suites, st.integers(1, 8))
def test_shards_hold_each_case_once_and_differ_by_at_most_the_longest(cases, count):
    shards = balance(cases, count)
    loads = [sum(case.seconds for case in shard) for shard in shards]
    assert len(shards) == count
    assert ids(shards) == ids([cases])
    assert max(loads) - min(loads) <= max((case.seconds for case in cases), default=0)


@seeded
@given(suites, st.integers(1, 8), st.data())
def test_the_plan_does_not_depend_on_the_order_of_collection(cases, count, data):
    shuffled = data.draw(st.permutations(cases))
    assert Plan(balance(shuffled, count)).digest() == Plan(balance(cases, count)).digest()


@seeded
@given(suites, st.integers(1, 16))
def test_the_queue_holds_each_case_once(cases, workers):
    assert ids([queue_order(cases, workers)]) == ids([cases])


def test_slow_cases_head_separate_blocks_and_large_ones_come_early():
    cases = [*map(Case, "abcd"), Case("L", gpu_bytes=9 * GIB), Case("S", seconds=60), Case("T", seconds=30)]
    assert "".join(case.id for case in queue_order(cases, 3)) == "La" + "Tb" + "Scd"


@pytest.mark.parametrize(
    ("card_gib", "peaks", "workers", "shared_gib"),
    [(80, [0, 0, 40], 15, 57), (80, [17, 17, 0], 4, 68), (80, [75], 1, 71), (24, [0], 10, 11)],
)
def test_the_typical_peak_sets_the_number_of_workers(card_gib, peaks, workers, shared_gib):
    machine = Machine("x86_64", 16, gpus=(Gpu("card", memory_bytes=card_gib * GIB),))
    (lane,) = divide_machine(machine, [Case("a", gpu_bytes=peak * GIB) for peak in peaks], 2, None)
    assert (lane.workers, lane.shared_gib) == (workers, shared_gib)
