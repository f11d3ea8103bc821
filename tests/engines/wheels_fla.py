"""FLA's layers run on our kernels and still train, and our functions give the results of FLA's."""

import inspect
import os
import sys
from collections import Counter
from importlib import import_module

import pytest
import torch
from interpreting import suit_the_interpreter

from kernlane import assert_matches
from kernlane_kernels.engines import fla as engine

sys.path.append(os.environ["ENGINE_SOURCES"])
layers, ops = import_module("fla.layers"), import_module("fla.ops")
conv = import_module("fla.modules.causal_conv1d.ops")
Cache = import_module("fla.models.cache_utils").Cache
suit_the_interpreter("fla")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16  # the interpreter cannot multiply bf16
HEAD = 32


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def theirs(name):
    return getattr(conv if "conv" in name else ops, name, None) or next(
        getattr(import_module(module), name)
        for module, functions in (engine.DISPATCHED | engine.UNDISPATCHED).items()
        if name in functions
    )


@pytest.mark.parametrize("name", sorted({*engine.__all__} - {"install"}))
def test_our_parameters_are_flas(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(engine, name)) == positional(theirs(name))


def delta_rule(name, raw=False, packed=False, **options):
    batch, tokens = 1 if packed else 2, 70 if "chunk" in name else 3
    channels = (HEAD,) if "kda" in name else ()
    q, k = normal(2, batch, tokens, 1, HEAD)
    g, beta = normal(batch, tokens, 1, *channels, dtype=torch.float32), normal(batch, tokens, 1)
    call = {
        "q": q,
        "k": k,
        "v": normal(batch, tokens, 1, HEAD),
        "g": -g.sigmoid() / 8,
        "beta": beta.sigmoid(),
    }
    call |= {"initial_state": normal(2, 1, HEAD, HEAD, dtype=torch.float32), "output_final_state": True}
    if raw:
        call |= {"g": g, "beta": beta, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        call |= {"A_log": g.new_full((1,), -0.5), "dt_bias": g.new_full(channels or (1,), -3)}
    if packed:
        call["cu_seqlens"] = torch.tensor([0, 2, tokens], device=DEVICE)
    return call | {"use_qk_l2norm_in_kernel": True} | options


def convolution(name, packed=False):
    shape = (2, 1) if "update" in name else (2, 5)
    x, residual = normal(
        2, *(shape[::-1] if packed and "update" in name else (1, 10) if packed else shape), 8
    )
    call = {"x": x, "residual": residual, "weight": normal(8, 4), "bias": normal(8), "activation": "silu"}
    if "update" in name:
        return call | {"cache": normal(2, 8, 4)}
    offsets = torch.tensor([0, 2, 10], device=DEVICE) if packed else None
    return call | {"initial_state": normal(2, 8, 4), "output_final_state": True, "cu_seqlens": offsets}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("chunk_kda", {"lower_bound": -0.001, "return_intermediate_states": True}),
        ("chunk_kda", {"raw": True, "packed": True, "safe_gate": True, "lower_bound": -5.0, "A_log": None}),
        ("chunk_gated_delta_rule", {"raw": True, "allow_neg_eigval": True, "scale": 0.5}),
        (
            "chunk_gated_delta_rule",
            {"packed": True, "state_v_first": True, "return_intermediate_states": True},
        ),
        ("fused_recurrent_kda", {}),
        ("fused_recurrent_kda", {"initial_state": None, "output_final_state": False}),
        (
            "fused_recurrent_kda",
            {"raw": True, "packed": True, "state_v_first": True, "allow_neg_eigval": True},
        ),
        ("fused_recurrent_kda_fwd", {"raw": True, "lower_bound": -5.0}),
        ("fused_recurrent_gated_delta_rule", {"g": None, "beta": None}),
        ("fused_recurrent_gated_delta_rule", {"raw": True, "packed": True, "allow_neg_eigval": True}),
        ("fused_recurrent_gated_delta_rule_fwd", {"inplace_final_state": True, "scale": 0.5}),
        ("causal_conv1d", {}),
        ("causal_conv1d", {"packed": True}),
        ("causal_conv1d_update", {}),
        ("causal_conv1d_update", {"packed": True}),
    ],
    ids=str,
)
@torch.no_grad()
def test_results_and_written_tensors_match(name, options, served):
    def tensors_after(function):
        torch.manual_seed(0)
        arguments = (convolution if "conv" in name else delta_rule)(name, **options)
        return [*function(**arguments), *(t for t in arguments.values() if isinstance(t, torch.Tensor))]

    for actual, expected in zip(
        tensors_after(getattr(engine, name)), tensors_after(theirs(name)), strict=True
    ):
        if expected is None:
            assert actual is None
        elif not torch.equal(actual, expected):
            assert actual.dtype == expected.dtype
            assert_matches(actual, expected, precision=DTYPE)
    assert served == [], "FLA's own kernels must have run"


def decode(layer, x):
    """A padded batch, long enough for the chunked kernel, and then one token from the cache."""
    mask = torch.ones(2, x.shape[1], dtype=torch.long, device=DEVICE)
    mask[1, :60] = 0
    cache = Cache()
    with torch.no_grad():
        first = layer.eval()(x[:, :-1], mask[:, :-1], cache, use_cache=True)[0]
        return first, layer(x[:, -1:], mask, cache, use_cache=True)[0]


def train(layer, x):
    output = layer.train()(x[:1, :8])[0]
    return torch.autograd.grad(output.float().square().sum(), [*layer.parameters()])


@pytest.fixture(scope="module")
def before_install():
    """The tests above need FLA's own kernels, and so come first."""
    torch.manual_seed(0)
    sizes = {"hidden_size": HEAD, "head_dim": HEAD, "num_heads": 1, "expand_v": 1, "layer_idx": 0}
    made = {"kda": layers.KimiDeltaAttention(**sizes), "gated_delta_rule": layers.GatedDeltaNet(**sizes)}
    x = normal(2, 67, HEAD)
    results = {
        rule: (layer.to(DEVICE, DTYPE), x, decode(layer, x), train(layer, x)) for rule, layer in made.items()
    }
    engine.install()
    engine.install()
    return results


@pytest.mark.parametrize("rule", ["kda", "gated_delta_rule"])
def test_a_layer_runs_on_our_kernels(rule, before_install, served):
    layer, x, outputs, _ = before_install[rule]
    for actual, expected in zip(decode(layer, x), outputs, strict=True):
        assert_matches(actual, expected)
    convolutions = {"causal_conv1d_fwd": 3, "causal_conv1d_update": 3}
    assert Counter(served) == convolutions | {f"chunk_{rule}": 1, f"fused_recurrent_{rule}_fwd": 1}


@pytest.mark.parametrize("rule", ["kda", "gated_delta_rule"])
def test_a_layer_still_trains(rule, before_install, served, caplog):
    layer, x, _, gradients = before_install[rule]
    for actual, expected in zip(train(layer, x), gradients, strict=True):
        assert_matches(actual, expected)
    assert served == []
    assert f"chunk_{rule} to the engine's own kernel: q requires grad" in caplog.text
