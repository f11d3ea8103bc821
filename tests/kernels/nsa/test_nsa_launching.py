"""How NSA behaves on a GPU: a graph whose lists grow, and the repeatability of each launch setting."""

import pytest
from kernel_checks import needs_gpu
from launch_probes import replayed, same_bits
from nsa_calls import SIZES, Selection, assert_right, label, make_selection

pytestmark = needs_gpu


@pytest.mark.requires(caching_allocator=True)
def test_a_graph_replays_with_longer_lists():
    captured, later = make_selection().with_lists([0, -1, -1]), make_selection()
    result = replayed(lambda *tensors: Selection(*tensors, later.block_size).run(), captured[:4], later[:4])
    assert_right(later, result)
    assert same_bits(result, later.run())


@pytest.mark.requires(memory_gib=2)
@pytest.mark.parametrize(
    "sizes",
    [pytest.param(sizes | {"heads": (16, 4)}, id=label(sizes)) for sizes in SIZES]
    + [
        pytest.param({"heads": (64, 4)}, id="groups of 16"),
        pytest.param({"heads": (16, 4), "batch": 2, "entries": 16}, id="dense lists"),
    ],
)
def test_every_launch_setting_repeats_its_bits(sizes):
    call = make_selection(4096, **{"entries": 6} | sizes)
    first = call.run()
    assert_right(call, first)
    assert all(same_bits(call.run(), first) for _ in range(49))
