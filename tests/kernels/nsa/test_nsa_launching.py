"""How NSA behaves on a GPU: graphs, syncs, compilations, devices and repeatability."""

import pytest
import torch
from kernel_checks import needs_gpu
from launch_probes import compilations, replayed, same_bits, syncs_forbidden
from nsa_calls import SIZES, Selection, assert_right, label, make_selection

pytestmark = needs_gpu


@pytest.mark.requires(caching_allocator=True)
def test_a_graph_replays_with_longer_lists():
    captured, later = make_selection().with_lists([0, -1, -1]), make_selection()
    result = replayed(lambda *tensors: Selection(*tensors, later.block_size).run(), captured[:4], later[:4])
    assert_right(later, result)
    assert same_bits(result, later.run())


def test_the_host_never_waits():
    call = make_selection()
    with syncs_forbidden():
        result = call.run()
    assert_right(call, result)


def test_new_lengths_compile_nothing():
    # No other test has this group size, so none can have compiled a variant on this one's behalf.
    sizes = {"heads": (14, 2), "size": 32, "block_size": 16}
    with compilations() as warming:
        for tokens in (1, 16, 17):
            make_selection(tokens, **sizes).run()
    with compilations() as later:
        for tokens in range(18, 61):
            make_selection(tokens, **sizes).run()
    assert warming, "the hook saw no compilation at all"
    assert later == []


@pytest.mark.requires(gpus=2)
def test_launches_go_to_the_tensors_device():
    call = make_selection()
    elsewhere = call.but(**{name: tensor.to("cuda:1") for name, tensor in call.tensors.items()})
    o, lse = elsewhere.run()
    assert (torch.cuda.current_device(), o.device.index, lse.device.index) == (0, 1, 1)
    assert_right(elsewhere, (o, lse))


@pytest.mark.requires(memory_gib=2)
@pytest.mark.parametrize(
    "sizes",
    [pytest.param(sizes | {"heads": (16, 4)}, id=label(sizes)) for sizes in SIZES]
    + [
        pytest.param({"heads": (64, 4)}, id="groups of 16"),
        pytest.param({"heads": (16, 4), "batch": 2, "entries": 16}, id="tall tiles"),
    ],
)
def test_every_launch_setting_repeats_its_bits(sizes):
    call = make_selection(4096, **{"entries": 6} | sizes)
    first = call.run()
    assert_right(call, first)
    assert all(same_bits(call.run(), first) for _ in range(49))
