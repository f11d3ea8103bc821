"""What a logged step may touch: padding, strides, huge offsets and huge grids, graphs and traces."""

import pytest
import torch
from kernel_calls import FEW_HEADS, indices
from kernel_checks import in_both_packages, needs_gpu
from logged_calls import KDA, PER_TOKEN, Server, both_rules, make_logged_step, make_pool, make_tokens
from odd_tensors import needs_address_space, scattered, untouched
from operator_table import assert_same_outcome, copied, tensors_in

import kernlane_kernels

RAGGED = FEW_HEADS | {"key_size": 65, "value_size": 48}


def serve(rule, step, function=None):
    """Three steps, of which the last folds a request of six tokens or more, and a flush."""
    outputs = [(function or getattr(kernlane_kernels, rule))(**step).clone() for _ in range(3)]
    batch = [step.get(name) for name in ("pool", "log", "ssm_state_indices", "num_accepted_tokens")]
    kernlane_kernels.flush_decode_log(*batch, null_block_id=step.get("null_block_id"))
    return outputs, step["pool"]


@both_rules
@pytest.mark.parametrize(
    ("slot", "length", "null_block_id"),
    [(-1, 2, None), (3, 2, None), (0, 2, 0), (2, 0, None), (2, 9, None)],
    ids=["negative", "past the pool", "null block", "no tokens", "too many tokens"],
)
def test_padding_changes_nothing(rule, slot, length, null_block_id):
    step = make_logged_step(rule, [length, 7], slots=[slot, 1], **FEW_HEADS) | {
        "null_block_id": null_block_id
    }
    guarded = make_pool(5, **FEW_HEADS)
    log = kernlane_kernels.decode_log(guarded, rule == KDA)
    step |= {"pool": guarded[1:4], "log": [tensor[1:4] for tensor in log]}
    before, others = guarded.clone(), [0, 1, 3, 4]
    step["out"] = torch.full_like(step["v"], torch.nan)
    outputs, _ = serve(rule, step)
    assert not outputs[-1][:, :length].any()
    assert outputs[-1][:, length:].isfinite().all()
    assert torch.equal(guarded[others], before[others])
    assert not any(tensor[others].any() for tensor in log)


@in_both_packages
@both_rules
def test_rows_outside_every_request_are_zero(package, rule):
    step = make_logged_step(rule, [3, 3], **RAGGED) | {"cu_seqlens": indices([1, 2, 4])}
    step |= {
        "log": package.decode_log(step["pool"], rule == KDA),
        "out": torch.full_like(step["v"], torch.nan),
    }
    assert getattr(package, rule)(**step) is step["out"]
    assert step["out"][0].flatten(1).any(1).tolist() == [False, True, True, True, False, False]


@both_rules
def test_no_requests(rule):
    outputs, _ = serve(
        rule, make_logged_step(rule, [3], slots=[], **FEW_HEADS) | {"cu_seqlens": indices([0])}
    )
    assert not outputs[0].any()


@both_rules
def test_entries_that_do_not_stand_are_never_read(rule):
    server = Server(rule, make_pool(1, **RAGGED))
    for tensor in server.log[:3]:
        tensor.fill_(torch.nan)
    server.step(make_tokens(rule, 5, **RAGGED), [0], [5])
    for tensor in server.log[:3]:
        tensor[:, :, :, 2:] = torch.nan
    server.step(make_tokens(rule, 1, **RAGGED), [0], [1], accepted=[2])
    server.flush([0])


@pytest.mark.parametrize(("spoilt", "clamped"), [(-5, 0), (2**31 - 1, 16)])
def test_a_spoilt_cursor_stays_inside_the_log(spoilt, clamped):
    def outcome(settled):
        own = copied(step)
        own["log"].cursors[1, :, 0] = settled
        return getattr(kernlane_kernels, KDA)(**own), tensors_in(own)

    step = make_logged_step(KDA, [2], **FEW_HEADS)
    assert_same_outcome(outcome(spoilt), outcome(clamped))


@both_rules
def test_strided_tensors_give_the_same_bits(rule):
    step = make_logged_step(rule, [7, 2]) | {"num_accepted_tokens": indices([6, 1])}
    step["out"] = torch.empty_like(step["v"])
    strided = {name: scattered(value, 2) for name, value in step.items() if name != "log"}
    strided["log"] = [tensor.repeat_interleave(2, 0)[::2] for tensor in step["log"]]
    assert_same_outcome(serve(rule, strided), serve(rule, step))


@needs_address_space(gib=22)
@both_rules
def test_a_slot_two_billion_elements_into_the_pool_and_the_log(rule):
    def far(tensor):
        stride = 2**19 if tensor.is_floating_point() else tensor.stride(0)
        buffer = untouched(4097 * stride, tensor.dtype)
        spread = buffer.as_strided((4097, *tensor.shape[1:]), (stride, *tensor.stride()[1:]))
        spread[-1] = tensor[-1]
        return spread

    step = make_logged_step(rule, [7], **FEW_HEADS)
    large = {"pool": far(step["pool"]), "log": [*map(far, step["log"])], "ssm_state_indices": indices([4096])}
    (outputs, pool), (expected, small) = serve(rule, step | large), serve(rule, step)
    assert_same_outcome((outputs, pool[-1]), (expected, small[-1]))


@needs_address_space(gib=5)
@both_rules
@pytest.mark.parametrize("lengths", [[3], [2, 1]])
def test_tokens_a_billion_elements_apart(rule, lengths):
    buffer, step = untouched(2**31 + 2**20, torch.bfloat16), make_logged_step(rule, lengths, **FEW_HEADS)
    step["g"] = step["g"].bfloat16()
    spread = {
        name: buffer.as_strided(step[name].shape, (0, 2**30, *step[name].stride()[2:]), n * 2**16)
        for n, name in enumerate(PER_TOKEN)
    }
    for name, tensor in spread.items():
        tensor[0] = step[name][0]
    assert_same_outcome(serve(rule, copied(step) | spread), serve(rule, step))


@pytest.mark.requires(gpu=True, memory_gib=4)
@both_rules
@pytest.mark.parametrize(("requests", "size"), [(65_540, 16), (1024, 128)])
def test_copies_of_one_request_agree_on_a_crowded_card(rule, requests, size):
    """This also finds a race between warps, which shows as a few programs that differ."""
    step = make_logged_step(rule, [7], slots=[0], key_size=size, value_size=size)
    many = {name: step[name].expand(requests, *step[name].shape[1:]) for name in PER_TOKEN}
    pool = step["pool"][:1].repeat(requests, 1, 1, 1)
    many |= {"pool": pool, "log": kernlane_kernels.decode_log(pool, rule == KDA)}
    outputs, _ = serve(rule, many | {"ssm_state_indices": indices(range(requests))})
    assert all((tensor == tensor[0]).all() for tensor in (*outputs, pool))
    assert pool.isfinite().all()


@needs_gpu
@both_rules
def test_one_graph_serves_a_log_that_fills_and_folds(rule):
    function, step = getattr(kernlane_kernels, rule), make_logged_step(rule, [8, 3])
    step["num_accepted_tokens"] = indices([1, 1])
    eager, graph = copied(step), torch.cuda.CUDAGraph()
    function(**copied(step))
    with torch.cuda.graph(graph):
        output = function(**step)
    for n in range(12):
        for arguments in (step, eager):
            arguments["num_accepted_tokens"].fill_(1 + n % 8)
        graph.replay()
        assert_same_outcome((output, tensors_in(step)), (function(**eager), tensors_in(eager)))


def test_traced_steps_see_each_others_writes():
    def two_steps(**step):
        kernlane_kernels.logged_recurrent_kda(**step)
        output = kernlane_kernels.logged_recurrent_kda(**step)
        kernlane_kernels.flush_decode_log(step["pool"], step["log"], step["ssm_state_indices"])
        return output

    step = make_logged_step(KDA, [2], **FEW_HEADS)
    eager, traced = copied(step), torch.compile(two_steps, backend="aot_eager", fullgraph=True)
    assert_same_outcome((traced(**step), tensors_in(step)), (two_steps(**eager), tensors_in(eager)))
