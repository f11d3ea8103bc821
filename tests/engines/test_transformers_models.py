"""Small random models give their own logits on our kernels."""

import importlib
import inspect
import sys
from collections import Counter

import pytest
import torch

from kernlane import assert_matches

transformers = pytest.importorskip("transformers")

from kernlane_kernels.engines import _rebinding  # noqa: E402
from kernlane_kernels.engines import transformers as engine  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHARED = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Square states, so that a transposed one would raise no error.
GDN = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
KDA = {"linear_num_heads": 2, "linear_head_dim": 16, "kv_lora_rank": 16, "mlp_layer_types": ["dense"] * 2}
MODELS = {"qwen3_5_text": GDN, "qwen3_next": GDN | {"mlp_only_layers": [0, 1]}, "kimi_linear": KDA}


@pytest.fixture
def install(monkeypatch):
    """`install`, undone after the test."""
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.setattr(_rebinding.REBINDER, "replacements", {})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield engine.install
    for name, functions in _rebinding.REBINDER.replacements.items():
        for function in functions if name in sys.modules else ():
            setattr(sys.modules[name], function, getattr(sys.modules[name], function).__wrapped__)


def small_model(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHARED | MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, -2)  # As initialised, a state is forgotten within a token.
    return model.to(DEVICE).eval()


def tokens(count):
    return torch.randint(1, 64, (2, count), generator=torch.Generator().manual_seed(count)).to(DEVICE)


@torch.no_grad()
def converse(model):
    """Prefill a left-padded batch, decode from its cache, and prefill a second turn."""
    mask = torch.ones_like(tokens(18))
    mask[1, :5] = 0
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    answer = model.generate(tokens(18), attention_mask=mask, max_new_tokens=3, **options)
    mask = torch.nn.functional.pad(mask, (0, 2 + 3), value=1)
    return *answer.logits, model(tokens(3), attention_mask=mask, cache=answer.cache).logits


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_gives_its_own_logits(kind, install, served):
    model = small_model(kind)
    expected = converse(model)
    install()
    install()
    for actual, wanted in zip(converse(model), expected, strict=True):
        assert_matches(actual, wanted, rtol=0, atol=1e-3, norm=1e-4)
    rule = "kda" if kind == "kimi_linear" else "gated_delta_rule"
    names = ("causal_conv1d_fn", "causal_conv1d_update", f"chunk_{rule}", f"fused_recurrent_{rule}")
    assert Counter(served) == dict.fromkeys(names, 2)


def test_training_stays_with_transformers_and_is_logged_once(install, served, caplog):
    model = small_model("qwen3_5_text").train()

    def gradient():
        loss = model(tokens(5), labels=tokens(5), use_cache=False).loss
        return torch.autograd.grad(loss, model.model.layers[0].linear_attn.conv1d.weight)[0]

    expected = gradient()
    install()
    assert_matches(gradient(), expected)
    assert_matches(gradient(), expected)
    assert served == []
    ours = [record.message for record in caplog.records if record.name == "kernlane_kernels.engines"]
    assert len(ours) == 2
    assert all("requires grad" in message for message in ours)


@torch.no_grad()
def test_a_head_size_that_the_kernels_lack_stays_with_transformers(install, served):
    model = small_model("kimi_linear", linear_head_dim=8)
    expected = model(tokens(5)).logits
    install()
    assert_matches(model(tokens(5)).logits, expected, rtol=0, atol=1e-3, norm=1e-4)
    assert served == ["causal_conv1d_fn"]


@torch.no_grad()
def test_packed_sequences_are_kept_apart():
    q, k, v = torch.randn(3, 1, 9, 1, 16, device=DEVICE)
    inputs = q, k, v, -torch.rand(1, 9, 1, device=DEVICE), torch.rand(1, 9, 1, device=DEVICE) / 16
    packed, _ = engine.chunk_gated_delta_rule(*inputs, cu_seqlens=torch.tensor([0, 4, 9], device=DEVICE))
    assert_matches(packed[:, 4:], engine.chunk_gated_delta_rule(*(t[:, 4:] for t in inputs))[0])
    for name, value in {"seq_idx": torch.zeros(1, 9), "scale": 0.5, "state_v_first": True}.items():
        with pytest.raises(ValueError, match=name):
            engine.chunk_gated_delta_rule(*inputs, **{name: value})


def test_every_listed_model_has_the_functions_that_we_replace():
    for module, functions in engine.REPLACEMENTS.items():
        for name, ours in functions.items():
            theirs = inspect.signature(getattr(importlib.import_module(module), name).forward)
            assert list(theirs.parameters) == list(inspect.signature(ours).parameters), f"{module}.{name}"
