"""transformers' Qwen3.5 gives the same logits on our kernels as on its torch path. Then a layer is timed."""

# ruff: noqa: E402

import logging
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[2]))
# The model prefers these two to its torch path, so they must not be found.
sys.modules["fla"] = sys.modules["causal_conv1d"] = None  # type: ignore[assignment]

from recipes.scorecard import DEVICE, ON_GPU, Scorecard, normal  # isort: skip (before Triton is imported)

from transformers import DynamicCache, Qwen3_5ForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from kernlane import assert_matches
from kernlane_kernels.engines.transformers import install

KEY_HEADS, VALUE_HEADS, HEAD_SIZE = (2, 4, 128) if ON_GPU else (1, 2, 16)
PROMPT, NEW_TOKENS, FOLLOW_UP = (200, 16, 70) if ON_GPU else (18, 3, 2)
LINEAR_LAYERS = 3 if ON_GPU else 1
VOCABULARY, PADDING = 256, 5
TIMED = ((1, 8192), (8, 1024), (64, 16))  # sequences and their length; a decode step follows each


def small_model() -> Any:
    config = Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=LINEAR_LAYERS + 1,
        layer_types=[*["linear_attention"] * LINEAR_LAYERS, "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=VALUE_HEADS,
        linear_key_head_dim=HEAD_SIZE,
        linear_value_head_dim=HEAD_SIZE,
        initializer_range=0.1,
        pad_token_id=0,
    )
    model: Any = Qwen3_5ForCausalLM(config)
    for layer in model.model.layers[:LINEAR_LAYERS]:
        layer.linear_attn.A_log.uniform_(-4, -2)  # As initialised, a state is forgotten within a token.
    return model.to(DEVICE).eval()


def converse(model: Any, prompt: Tensor, follow_up: Tensor) -> dict[str, Tensor]:
    """Generate from a left-padded batch, then prefill a second turn on the same cache."""
    mask = torch.ones_like(prompt)
    mask[1, :PADDING] = 0
    answer = model.generate(
        prompt,
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(mask, (0, NEW_TOKENS - 1 + FOLLOW_UP), value=1)
    second_turn = model(follow_up, attention_mask=mask, cache=answer.cache)
    return {
        "prefill": answer.logits[0],
        "cached generation": torch.stack(answer.logits[1:]),
        "second turn": second_turn.logits,
    }


def check_logits(card: Scorecard) -> None:
    """Installs the kernels halfway."""
    model = small_model()
    prompt, follow_up = (torch.randint(1, VOCABULARY, (2, n), device=DEVICE) for n in (PROMPT, FOLLOW_UP))
    expected, originals = converse(model, prompt, follow_up), vars(modeling_qwen3_5).copy()
    logging.getLogger("kernlane_kernels.engines").addHandler(refusals := BufferingHandler(capacity=100))
    install()
    actual = converse(model, prompt, follow_up)
    for stage in expected:
        with card.row(stage, "logits = torch path"):
            assert_matches(actual[stage], expected[stage], rtol=0, atol=1e-3, norm=1e-4)
    with card.row("install()", "replaces four functions"):
        assert sum(getattr(modeling_qwen3_5, name) is not value for name, value in originals.items()) == 4
    with card.row("install()", "no call goes back to torch"):
        assert not refusals.buffer, refusals.buffer[0].getMessage()


def median_milliseconds(call: Callable[[], object]) -> float:
    """Of an eager call from start to finish, host time included."""
    seconds = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def time_layer() -> dict[str, float]:
    """One whole linear-attention layer in bf16, its projections and norm included. It needs a GPU."""
    config: Any = Qwen3_5TextConfig()
    times = {}
    layer = modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, layer_idx=0).to(DEVICE, torch.bfloat16)
    for batch, tokens in TIMED:
        prompt = normal(batch, tokens, config.hidden_size, dtype=torch.bfloat16)
        token, cache = prompt[:, :1].contiguous(), DynamicCache(config=config)
        layer(prompt, cache)
        times[f"Prefill, {batch} × {tokens:,}"] = median_milliseconds(partial(layer, prompt))
        times[f"Decode, batch {batch}"] = median_milliseconds(partial(layer, token, cache))
    return times


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # or the torch path's convolution would be the less exact
    card = Scorecard("transformers' Qwen3.5")
    theirs = time_layer() if ON_GPU else {}
    check_logits(card)
    code = card.report()
    if ON_GPU and card.passed:  # The speed of a wrong answer is of no interest.
        for case, ours in time_layer().items():
            print(f"{case}: {ours:.2f} ms against {theirs[case]:.2f} ms, {theirs[case] / ours:.1f}× as fast")
    return code


if __name__ == "__main__":
    sys.exit(main())
