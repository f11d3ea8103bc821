"""Calls as the layers of vLLM and SGLang make them, at any size."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernlane import assert_matches

Arguments = dict[str, Any]


class Sizes(NamedTuple):
    device: str
    dtype: torch.dtype
    heads: int  # value heads. GDN has half as many key heads.
    head_size: int
    prompts: tuple[int, ...]
    requests: int  # that decode
    drafts: int = 4

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device).to(dtype or self.dtype)

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths: Any) -> Tensor:
        return self.integers([0, *lengths]).cumsum(0, dtype=torch.int32)

    def slots(self, *shape: int) -> Tensor:
        """In no order, and never vLLM's null block."""
        return 1 + torch.randperm(torch.Size(shape).numel(), device=self.device).int().view(shape)

    def states(self, *rows: int) -> Tensor:
        return self.normal(*rows, self.heads, self.head_size, self.head_size, dtype=torch.float32)

    def qkv(self, tokens: int, kda: bool) -> Arguments:
        q, k = self.normal(2, 1, tokens, self.heads if kda else self.heads // 2, self.head_size)
        return {"q": q, "k": k, "v": self.normal(1, tokens, self.heads, self.head_size)}

    def raw(self, tokens: int, kda: bool, names: str) -> Arguments:
        """A raw gate, beta's logit, the log rates and the biases, under these four names."""
        channels = (self.head_size,) if kda else ()
        gate, beta = self.normal(1, tokens, self.heads, *channels), self.normal(1, tokens, self.heads)
        rates = self.normal(self.heads, dtype=torch.float32) / 4
        biases = self.normal(self.heads, *channels, dtype=torch.float32).flatten() - 5  # a long memory
        return dict(zip(names.split(), (gate, beta, rates, biases), strict=True))

    def activated(self, tokens: int, kda: bool) -> Arguments:
        gate, beta, *_ = self.raw(tokens, kda, "g beta rates biases").values()
        return {"g": -gate.float().sigmoid() / 16, "beta": beta.float().sigmoid()}


class Call(NamedTuple):
    label: str
    module: str  # the engine's
    name: str
    build: Callable[[Sizes], Arguments]
    scratch: tuple[str, ...] = ()  # inputs that the engine's kernel happens to overwrite
    precision: torch.dtype | None = None  # in which it multiplies, if that is not the inputs' dtype

    @property
    def engine(self) -> str:
        return self.module.partition(".")[0]

    def functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Ours and the engine's."""
        ours = import_module(f"kernlane_kernels.engines.{self.engine}")
        return getattr(ours, self.name), getattr(import_module(self.module), self.name)

    def arguments(self, sizes: Sizes) -> Arguments:
        torch.manual_seed(0)
        return self.build(sizes)

    @torch.no_grad()
    def compare(self, sizes: Sizes) -> float:
        """Check what both return, and every tensor that they were given. Returns the largest error."""
        ours, theirs = (self._tensors_after(function, sizes) for function in self.functions())
        assert ours.keys() == theirs.keys(), f"{list(ours)}, where the engine has {list(theirs)}"
        errors = [0.0]
        for name, expected in theirs.items():
            assert ours[name].dtype == expected.dtype, f"{name} has dtype {ours[name].dtype}"
            if not torch.equal(ours[name], expected):
                assert_matches(ours[name], expected, precision=self.precision or sizes.dtype, name=name)
                errors.append(((ours[name].float() - expected).norm() / expected.float().norm()).item())
        return max(errors)

    def _tensors_after(self, function: Callable[..., Any], sizes: Sizes) -> dict[str, Tensor]:
        arguments = self.arguments(sizes)
        returned = function(**arguments)
        parts = returned if isinstance(returned, tuple) else (returned,)
        named = arguments | {f"result {at} of {len(parts)}": part for at, part in enumerate(parts)}
        return {n: t for n, t in named.items() if isinstance(t, Tensor) and n not in self.scratch}


def conv(s: Sizes, slots: int, pool: str, columns: int = 3) -> Arguments:
    dim = 2 * s.heads * s.head_size
    states = s.normal(slots + 1, columns, dim).mT
    return {"weight": s.normal(dim, 4) / 2, "bias": None, pool: states, "activation": "silu"}


def conv_prefill(s: Sizes) -> Arguments:
    requests = len(s.prompts)
    return conv(s, requests, "conv_states") | {
        "x": s.normal(sum(s.prompts), 2 * s.heads * s.head_size).T,
        "query_start_loc": s.offsets(s.prompts),
        "cache_indices": s.slots(requests),
        "has_initial_state": s.integers([n % 2 for n in range(requests)]).bool(),
    }


def conv_step(s: Sizes) -> Arguments:
    x = s.normal(s.requests, 2 * s.heads * s.head_size)
    return conv(s, s.requests, "conv_state") | {"x": x, "conv_state_indices": s.slots(s.requests)}


def packed_decode(s: Sizes, kda: bool, names: str) -> Arguments:
    mixed = s.normal(s.requests, (3 if kda else 2) * s.heads * s.head_size)
    return s.raw(s.requests, kda, names) | {"mixed_qkv": mixed, "initial_state": s.states(s.requests + 1)}


def flat_packed_decode(s: Sizes, kda: bool) -> Arguments:
    call = packed_decode(s, kda, "a b A_log dt_bias")
    return call | {
        "a": call["a"].view(s.requests, -1),
        "b": call["b"][0],
        "scale": s.head_size**-0.5,
        "out": s.normal(s.requests, 1, s.heads, s.head_size),
        "ssm_state_indices": s.slots(s.requests),
        "use_qk_l2norm_in_kernel": True,
    }


def accepted(s: Sizes) -> Tensor:
    return s.integers([1 + (n + 2) % s.drafts for n in range(s.requests)])


def vllm_conv_prefill(s: Sizes) -> Arguments:
    """With the table of 8-token blocks that vLLM makes once for all layers."""
    blocks = [(n, block) for n, length in enumerate(s.prompts) for block in range(-(-length // 8))]
    requests, places = s.integers(blocks).T.contiguous()
    tables = {"batch_ptr": requests, "token_chunk_offset_ptr": places}
    counts = {"tot": len(blocks), "mlist": requests, "mlist_len": len(blocks), "offsetlist": places}
    return conv_prefill(s) | {"metadata": type("Metadata", (), tables | {"nums_dict": {8: tables | counts}})}


def vllm_conv_speculation(s: Sizes) -> Arguments:
    return conv(s, s.requests, "conv_state", 2 + s.drafts) | {
        "x": s.normal(s.requests * s.drafts, 2 * s.heads * s.head_size),
        "conv_state_indices": s.slots(s.requests),
        "num_accepted_tokens": accepted(s),
        "query_start_loc": s.offsets([s.drafts] * s.requests),
        "max_query_len": s.drafts,
    }


def vllm_prefill(s: Sizes, kda: bool) -> Arguments:
    requests = len(s.prompts)
    return s.qkv(sum(s.prompts), kda) | {
        "initial_state": s.states(requests),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": s.offsets(s.prompts),
        "checkpoint_state": s.states(requests),
        "checkpoint_offsets": s.integers([length // 128 * 64 for length in s.prompts]),
    }


def vllm_glm_prefill(s: Sizes) -> Arguments:
    raw = s.raw(sum(s.prompts), True, "raw_g beta A_log g_bias")
    return vllm_prefill(s, True) | raw | {"beta": raw["beta"].float().sigmoid(), "safe_gate": True}


def vllm_kimi_prefill(s: Sizes) -> Arguments:
    call = vllm_prefill(s, True) | s.raw(sum(s.prompts), True, "raw_g raw_beta A_log g_bias")
    return call | {"lower_bound": -5.0, "out": torch.zeros_like(call["v"])}


def vllm_speculation(s: Sizes, kda: bool, names: str) -> Arguments:
    tokens = s.requests * s.drafts
    return (s.qkv(tokens, kda) | s.raw(tokens, kda, names)) | {
        "initial_state": s.states(tokens + 1),
        "cu_seqlens": s.offsets([s.drafts] * s.requests),
        "ssm_state_indices": s.slots(s.requests, s.drafts),
        "num_accepted_tokens": accepted(s),
    }


def tree(s: Sizes) -> tuple[Tensor, ...]:
    """Draft 0 has the children 1 and 2, and draft 1 has 3: first children, next siblings and parents."""
    return tuple(s.integers([row] * s.requests) for row in ([1, 3, -1, -1], [-1, 2, -1, -1], [0, 0, 0, 1]))


def sglang_conv_verify(s: Sizes, is_tree: bool) -> Arguments:
    dim = 2 * s.heads * s.head_size
    call = conv_step(s) | {
        "x": s.normal(s.requests, s.drafts, dim).mT,
        "intermediate_state_indices": s.slots(s.requests),
    }
    if not is_tree:  # A chain's windows overlap, so that each input is stored once.
        windows = s.normal(s.requests + 1, dim, s.drafts + 2).unfold(2, 3, 1).transpose(1, 2)
        return call | {"intermediate_conv_window": windows}
    children, siblings, parents = tree(s)
    return call | {
        "intermediate_conv_window": s.normal(s.requests + 1, s.drafts, dim, 3),
        "retrieve_next_token": children,
        "retrieve_next_sibling": siblings,
        "retrieve_parent_token": torch.zeros_like(parents),
    }


def sglang_prefill(s: Sizes, kda: bool) -> Arguments:
    requests = len(s.prompts)
    return s.qkv(sum(s.prompts), kda) | {
        "initial_state": s.states(requests + 1),
        "initial_state_indices": s.slots(requests),
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": s.offsets(s.prompts),
        "track_state": s.states(requests),
        "track_chunk_idx": s.integers([length // 128 or -1 for length in s.prompts]),
    }


def sglang_kda_prefill(s: Sizes) -> Arguments:
    raw = s.raw(sum(s.prompts), True, "g beta A_log dt_bias")
    return sglang_prefill(s, True) | raw | {"lower_bound": -5.0, "beta_is_raw": True}


def sglang_verify(s: Sizes, kda: bool, is_tree: bool) -> Arguments:
    tokens = s.requests * s.drafts
    return (s.qkv(tokens, kda) | s.raw(tokens, kda, "a b A_log dt_bias")) | {
        "softplus_beta": 1.0,
        "softplus_threshold": 20.0,
        "initial_state_source": s.states(s.requests + 1),
        "initial_state_indices": s.slots(s.requests),
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": s.offsets([s.drafts] * s.requests),
        "is_kda": kda,
        "disable_state_update": True,
        "intermediate_states_buffer": s.states(s.requests + 1, s.drafts),
        "intermediate_state_indices": s.slots(s.requests),
        "cache_steps": s.drafts,
        "retrieve_parent_token": tree(s)[2] if is_tree else None,
    }


V_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
V_FLA = "vllm.third_party.flash_linear_attention.ops"
V_GLM = "vllm.models.glm5next.nvidia.ops.third_party.kda"
V_KIMI = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
S_CONV = "sglang.kernels.ops.mamba.causal_conv1d_triton"
S_FLA = "sglang.kernels.ops.attention.fla"
S_GATING = "sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent"
GATING = "fused_sigmoid_gating_delta_rule_update"
PACKED_GDN, PACKED_KDA = "fused_recurrent_gated_delta_rule_packed_decode", "fused_recurrent_kda_packed_decode"
KIMI_NAMES = "raw_g raw_beta A_log dt_bias"

CALLS = [
    Call("conv prefill", V_CONV, "causal_conv1d_fn", vllm_conv_prefill),
    Call("conv step", V_CONV, "causal_conv1d_update", lambda s: conv_step(s) | {"validate_data": True}),
    Call("conv speculation", V_CONV, "causal_conv1d_update", vllm_conv_speculation),
    Call(
        "GDN prefill",
        f"{V_FLA}.chunk",
        "chunk_gated_delta_rule",
        lambda s: vllm_prefill(s, False) | s.activated(sum(s.prompts), False),
    ),
    Call("GDN decode", f"{V_FLA}.fused_recurrent", PACKED_GDN, lambda s: flat_packed_decode(s, False)),
    Call(
        "GDN speculation",
        f"{V_FLA}.fused_sigmoid_gating",
        GATING,
        lambda s: vllm_speculation(s, False, "a b A_log dt_bias") | {"use_qk_l2norm_in_kernel": True},
    ),
    Call("GLM's KDA prefill", f"{V_GLM}.kernels", "chunk_kda_with_fused_gate", vllm_glm_prefill, ("v",)),
    Call(
        "GLM's KDA speculation",
        f"{V_GLM}.kernels",
        "fused_recurrent_kda",
        lambda s: (
            vllm_speculation(s, True, "g beta a_log g_bias") | {"sigmoid_beta": True, "compute_gate": True}
        ),
    ),
    Call("Kimi's KDA prefill", f"{V_KIMI}.chunk", "chunk_kda_with_fused_gate", vllm_kimi_prefill),
    Call(
        "Kimi's KDA decode",
        f"{V_KIMI}.fused_recurrent",
        PACKED_KDA,
        lambda s: (
            packed_decode(s, True, KIMI_NAMES) | {"lower_bound": -5.0, "state_indices": s.slots(s.requests)}
        ),
    ),
    Call(
        "Kimi's KDA speculation",
        f"{V_KIMI}.fused_recurrent",
        "fused_recurrent_kda",
        lambda s: vllm_speculation(s, True, KIMI_NAMES) | {"lower_bound": None},
    ),
    Call("conv prefill", S_CONV, "causal_conv1d_fn", lambda s: conv_prefill(s) | {"seq_lens_cpu": s.prompts}),
    Call("conv step", S_CONV, "causal_conv1d_update", conv_step),
    Call("conv verify, chain", S_CONV, "causal_conv1d_update", lambda s: sglang_conv_verify(s, False)),
    Call("conv verify, tree", S_CONV, "causal_conv1d_update", lambda s: sglang_conv_verify(s, True)),
    Call(
        "GDN prefill",
        f"{S_FLA}.chunk",
        "chunk_gated_delta_rule",
        lambda s: sglang_prefill(s, False) | s.activated(sum(s.prompts), False),
    ),
    Call("GDN decode", f"{S_FLA}.fused_recurrent", PACKED_GDN, lambda s: flat_packed_decode(s, False)),
    Call("GDN verify, chain", S_GATING, GATING, lambda s: sglang_verify(s, False, False)),
    Call("GDN verify, tree", S_GATING, GATING, lambda s: sglang_verify(s, False, True)),
    Call("KDA prefill", f"{S_FLA}.kda", "chunk_kda", sglang_kda_prefill, ("v",), torch.bfloat16),
    Call(
        "KDA decode",
        f"{S_FLA}.fused_recurrent",
        PACKED_KDA,
        lambda s: flat_packed_decode(s, True) | {"lower_bound": -5.0},
    ),
    Call("KDA verify, tree", S_GATING, GATING, lambda s: sglang_verify(s, True, True)),
]
