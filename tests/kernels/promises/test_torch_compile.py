"""Under `torch.compile(fullgraph=True)`, every operator gives the results and errors of an eager call."""

import pytest
import torch
from conv_kda_calls import POOLS, make_step
from draft_calls import make_verification
from kernel_calls import FEW_HEADS, ON_GPU, PER_TOKEN, make_call, make_speculative_call
from kernel_checks import needs_gpu
from kernel_operators import (
    CONV_UPDATE,
    DECODERS,
    GDN_DECODE,
    GDN_PREFILL,
    KDA_DECODE,
    KDA_EXTEND,
    OPERATORS,
    each,
)
from nsa_calls import make_selection
from operator_table import copied, every_operator, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode
from vdn_calls import assert_factors_match, make_frames

import kernlane_kernels
from kernlane_kernels._common.runtime import compiling

# Both rewrite mutations. Inductor then generates code, which on a CPU takes a C++ compiler and much longer.
BACKEND = "inductor" if ON_GPU else "aot_eager"


@pytest.fixture(autouse=True)
def _nothing_traced_yet():
    torch.compiler.reset()


def compiled(function, backend=BACKEND):
    return torch.compile(function, backend=backend, fullgraph=True)


def traced_once(function, backend=BACKEND):
    """Any call after the first raises if it needs a new trace."""
    traced, stances = compiled(function, backend), iter(["default"])

    def call(**arguments):
        with torch.compiler.set_stance(next(stances, "fail_on_recompile")):
            return traced(**arguments)

    return call


def function_of(operator):
    return getattr(kernlane_kernels, operator.function)


def small_call(operator, lengths=(1, 1), **options):
    return make_call(operator, lengths, **FEW_HEADS, **options)


def assert_as_eager(function, traced, arguments):
    """The same results, the same arguments among them, and the same changes to the arguments."""
    outcomes, handed_back = [], []
    for form, own in ((function, copied(arguments)), (traced, arguments)):
        result, tensors = form(**own), tensors_in(own)
        parts = result if isinstance(result, tuple) else [result]
        outcomes.append((result, tensors))
        handed_back.append([name for name, tensor in tensors.items() for part in parts if part is tensor])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, check_stride=True)
    assert handed_back[0] == handed_back[1]


class OpCalls(TorchDispatchMode):
    """Collects the calls of our ops that reach the dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kernlane":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def assert_op_is_sound(function, arguments, written):
    """Take the traced route without Dynamo's delay, and check the op that it leads to."""

    def traced(**arguments):
        with pytest.MonkeyPatch.context() as patch, seen:
            patch.setattr(compiling, "is_compiling", lambda: True)
            return function(**arguments)

    seen = OpCalls()
    assert_as_eager(function, traced, arguments)
    ((op, values),) = seen.calls
    passed = zip(op._schema.arguments, values, strict=True)
    assert [p.name for p, value in passed if p.is_write and value is not None] == written
    torch.library.opcheck(op, values)


@every_operator
def test_a_traced_call(row):
    assert_as_eager(row.function, compiled(row.function), row.draw(1))


@each(OPERATORS)
def test_one_trace_serves_all_lengths_and_batches(operator):
    function = function_of(operator)
    traced = traced_once(function)
    sized = {*PER_TOKEN, *(operator.names[role] for role in ("pool", "slots", "boundaries"))}
    for lengths in ([2, 0], [0, 3, 0]):
        arguments = copied(small_call(operator, lengths).arguments())
        for name, tensor in tensors_in(arguments).items():
            if name in sized or name == "has_initial_state":
                torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        assert_as_eager(function, traced, arguments)


@each(OPERATORS)
def test_each_op_declares_what_it_does(operator):
    written = [operator.names["pool"]] if operator.names["slots"] else []
    assert_op_is_sound(function_of(operator), small_call(operator, [1]).arguments(), written)


@each(DECODERS)
def test_a_speculative_call(operator):
    function, call = function_of(operator), make_speculative_call(operator, [2], [2], columns=2, **FEW_HEADS)
    assert_op_is_sound(function, copied(call.arguments()), [operator.names["pool"]])
    assert_as_eager(function, compiled(function), call.arguments())


@each(DECODERS)
def test_verifying_a_tree(operator):
    function, arguments = function_of(operator), make_verification(operator, [[0, 0, 0]]).arguments()
    written = (
        ["conv_state", "draft_windows", "draft_parents"] if operator is CONV_UPDATE else ["draft_states"]
    )
    assert_op_is_sound(function, copied(arguments), written)
    assert_as_eager(function, compiled(function), arguments)


def test_a_convolution_step_that_overwrites_its_input():
    def in_place(x, **arguments):
        return kernlane_kernels.causal_conv1d_update(x, **arguments, out=x)

    assert_as_eager(in_place, compiled(in_place), small_call(CONV_UPDATE).arguments())


@pytest.mark.parametrize(
    ("operator", "changes", "written"),
    [
        pytest.param(CONV_UPDATE, {"activation": True, "boundaries": None}, ["conv_state"], id="dense conv"),
        pytest.param(KDA_DECODE, {"pool": None, "slots": None}, [], id="no pool"),
        pytest.param(KDA_DECODE, {"out": ...}, ["initial_state", "out"], id="out"),
        pytest.param(KDA_DECODE, {"out": ..., "inplace_final_state": False}, ["out"], id="every state"),
        pytest.param(KDA_DECODE, {"slots": None, "final_state": ...}, ["final_state"], id="final state"),
        pytest.param(GDN_DECODE, {"out": ...}, ["initial_state", "out"], id="gdn out"),
        pytest.param(GDN_DECODE, {"slots": None, "output_final_state": False}, [], id="no final state"),
        pytest.param(GDN_PREFILL, {"pool": None, "slots": None, "state_v_first": False}, [], id="keys first"),
        pytest.param(GDN_PREFILL, {"out": ...}, ["initial_state", "out"], id="prefill out"),
        pytest.param(GDN_PREFILL, {"slots": None, "chunk_states": ...}, ["chunk_states"], id="chunk states"),
    ],
)
def test_results_and_mutations_follow_the_options(operator, changes, written):
    call = small_call(operator, [1], pool_size=1, slots=[0], pool_dtype=torch.bfloat16)
    if "out" in changes:
        changes = changes | {"out": torch.zeros_like(call["v"], dtype=torch.float32)[None]}
    for name in changes.keys() & {"chunk_states", "final_state"}:
        changes = changes | {name: torch.zeros_like(call["pool"])}
    assert_op_is_sound(function_of(operator), call.but(**changes).arguments(), written)


@pytest.mark.parametrize("out", [False, True], ids=["new output", "out"])
def test_the_one_launch_step(out):
    step = make_step([1], [2])
    if out:
        step["out"] = step["x"].new_zeros(1, 1, *step["initial_state"].shape[1:3])
    assert_op_is_sound(kernlane_kernels.fused_conv_recurrent_kda, step, [*POOLS, *["out"] * out])


def test_one_trace_serves_the_one_launch_steps_lengths_and_batches():
    function = kernlane_kernels.fused_conv_recurrent_kda
    traced = traced_once(function)
    for lengths in ([2, 0], [0, 3, 0]):
        step = copied(make_step(lengths, [2] * len(lengths)))
        for name in ("x", "g", "beta"):
            torch._dynamo.mark_dynamic(step[name], 1)
        for name in (*POOLS, "cu_seqlens", "ssm_state_indices", "num_accepted_tokens"):
            torch._dynamo.mark_dynamic(step[name], 0)
        assert_as_eager(function, traced, step)


def test_two_pools_in_one_buffer_must_be_cut_from_it_inside_the_compiled_code():
    """Cut outside, one of them is copied by Inductor, and with dynamic sizes from the wrong place."""
    function, step = kernlane_kernels.fused_conv_recurrent_kda, make_step([1], dtype=torch.float32)
    windows, states = (step.pop(name) for name in POOLS)
    buffer, size = torch.cat([windows.flatten(), states.flatten()]), windows.numel()

    def pools(buffer):
        return {"conv_state": buffer[:size].view_as(windows), "initial_state": buffer[size:].view_as(states)}

    def cut_inside(buffer, **step):
        return function(**step, **pools(buffer))

    with pytest.raises(RuntimeError, match="conv_state and initial_state are parts of one buffer"):
        compiled(function)(**step, **pools(buffer))
    assert_as_eager(cut_inside, compiled(cut_inside), step | {"buffer": buffer})


def test_nsa():
    function, arguments = kernlane_kernels.nsa_selection_forward, make_selection(1)._asdict()
    assert_op_is_sound(function, arguments, written=[])
    arguments["return_lse"] = True
    assert_op_is_sound(function, arguments, written=[])
    traced = traced_once(function)
    for tokens in (3, 5):
        arguments |= make_selection(tokens).tensors
        for tensor in tensors_in(arguments).values():
            torch._dynamo.mark_dynamic(tensor, 2)
        assert_as_eager(function, traced, arguments)


def test_vdn():
    def every_route(frames):
        usable = [kernlane_kernels.can_use_vdn_delta_factors(A, *frames[1:]) for A in (frames.A, frames.A.mT)]
        fused = frames.run(), frames.apply("vdn_scaled", fused=True)
        return usable, *fused, frames.apply("vdn_scaled"), frames.apply("sana_scaled")

    frames = make_frames(1)
    usable, *results = compiled(every_route)(frames)
    assert usable == [True, False]
    for rule, result in zip(["vdn_solve", "vdn_scaled", "vdn_scaled", "sana_scaled"], results, strict=True):
        assert_factors_match(result, frames.expected(rule))
    torch.library.opcheck(torch.ops.kernlane.fused_delta_factors.default, (*frames, 1))


def test_one_trace_serves_all_numbers_of_frames():
    function = kernlane_kernels.vdn_delta_factors
    traced = traced_once(function)
    for count in (2, 3):
        frames = make_frames(count)
        for tensor in frames:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_as_eager(function, traced, frames._asdict())


def test_steps_on_views_of_one_cache_see_each_others_writes():
    """Nothing but the declared mutation orders the steps, or keeps the first, whose output is unused."""

    def two_steps(cache, **arguments):
        kernlane_kernels.causal_conv1d_update(conv_state=cache[1].mT, **arguments)
        return kernlane_kernels.causal_conv1d_update(conv_state=cache[1].mT, **arguments)

    arguments = make_speculative_call(CONV_UPDATE, [2, 1], [2, 1], columns=2).arguments()
    cache = arguments.pop("conv_state").mT.repeat(3, 1, 1, 1)
    assert_as_eager(two_steps, compiled(two_steps), arguments | {"cache": cache})


@pytest.mark.parametrize(
    ("dynamic", "inference"),
    # Only Inductor loses a dynamic offset.
    [pytest.param(False, True, id="static"), pytest.param(True, False, id="dynamic", marks=needs_gpu)],
)
def test_a_view_of_a_view_is_written_where_it_lies(dynamic, inference):
    """Left to itself, torch misplaces this write, and more so when the same trace meets another layer."""

    def step(layer, **arguments):
        first = kernlane_kernels.causal_conv1d_update(conv_state=layer[1, ..., 1:], **arguments)
        layer.mul_(2)
        return first - kernlane_kernels.causal_conv1d_update(conv_state=layer[1, ..., 1:], **arguments)

    arguments = small_call(CONV_UPDATE, spare_columns=1, dtype=torch.float32).arguments()
    cache = arguments.pop("conv_state").repeat(3, 2, 1, 1, 1)
    expected, traced = cache.clone(), torch.compile(step, backend=BACKEND, fullgraph=True, dynamic=dynamic)
    with torch.inference_mode(inference):
        for layer in (1, 2):
            assert torch.equal(traced(cache[layer], **arguments), step(expected[layer], **arguments))
    assert torch.equal(cache, expected)


def test_lengths_on_the_host_cause_no_new_trace():
    function, arguments = kernlane_kernels.kda_extend, small_call(KDA_EXTEND, []).arguments()
    traced = traced_once(function, "eager")
    for lengths in ([1], [2, 3]):
        assert_as_eager(function, traced, arguments | {"extend_seq_lens_cpu": lengths})


def test_each_operator_has_a_limit_of_traces_to_itself():
    with torch._dynamo.config.patch(recompile_limit=1):
        for operator in (CONV_UPDATE, GDN_DECODE):
            compiled(function_of(operator), "eager")(**small_call(operator, []).arguments())


def test_a_parameter_that_no_op_can_take_is_named_as_the_operator_is_defined():
    def operator(x: torch.Tensor, sizes: dict): ...

    with pytest.raises(TypeError, match="cannot take `sizes: dict`"):
        compiling.compilable(lambda call: call["x"])(operator)


def test_an_eager_call_bypasses_the_dispatcher():
    with OpCalls() as seen:
        small_call(CONV_UPDATE).launch()
    assert seen.calls == []


def test_a_wrong_tensor_raises_the_eager_error_and_leaves_the_pool_alone():
    arguments = small_call(KDA_DECODE).arguments()
    before = arguments["initial_state"].clone()
    with pytest.raises(ValueError, match=r"^v has shape \[\d+\]; expected \[1, 2, HV, V\]$"):
        compiled(kernlane_kernels.fused_recurrent_kda)(**arguments | {"v": arguments["v"][0, 0, 0]})
    assert torch.equal(arguments["initial_state"], before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "x is NoneType; expected a tensor"),
        ({"null_block_id": 1.5}, "null_block_id is float; expected a Python int"),
        ({"bias": torch.ones(1, requires_grad=True)}, "bias requires grad"),
        ({"slots": None}, "unexpected keyword argument 'slots'"),
    ],
    ids=["no tensor", "option", "grad", "keyword"],
)
def test_an_error_while_tracing_names_the_argument(changes, message):
    with pytest.raises(torch._dynamo.exc.Unsupported, match=message):
        compiled(kernlane_kernels.causal_conv1d_update)(**small_call(CONV_UPDATE).arguments() | changes)
