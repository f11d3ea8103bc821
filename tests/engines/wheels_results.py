"""Our functions give the results of vLLM's and SGLang's own Triton kernels, and `install` puts them in."""

import sys
from functools import partial
from importlib import import_module

import pytest
import torch
import wheels  # noqa: F401
from benchmarks.engines.calls import CALLS, V_CONV, Sizes
from interpreting import suit_the_interpreter

from kernlane_kernels import engines

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = Sizes(DEVICE, torch.float16, heads=2, head_size=64, prompts=(130, 5), requests=2)
every_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call.engine}, {call.label}")


class KeptApart:
    """vLLM's conv prefill writes to the arguments that its grid is given, which the interpreter then uses."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[lambda arguments: grid(arguments.copy())]


@pytest.fixture(scope="module", autouse=True)
def _interpretable():
    for call in CALLS:
        call.functions()
    suit_the_interpreter("vllm", "sglang")
    conv = sys.modules[V_CONV]
    conv._causal_conv1d_fwd_kernel = KeptApart(conv._causal_conv1d_fwd_kernel)


@every_call
def test_results_and_written_tensors_match(call):
    call.compare(SIZES)


@pytest.fixture(scope="module")
def _installed():
    """As the engines load their plugins. The tests above need their kernels, and so come first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNLANE_KERNELS", "1")
        engines.vllm_plugin()
        engines.sglang_plugin()
    import_module("sglang.srt.plugins.hook_registry").HookRegistry.apply_hooks()


@every_call
@pytest.mark.usefixtures("_installed")
def test_the_plugins_send_the_engines_function_to_ours(call, served):
    call.functions()[1](**call.arguments(SIZES._replace(prompts=(3, 5))))
    assert len(served) == 1


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize(
    ("label", "refused"), [("GDN speculation", {"beta": 2.0}), ("GDN verify, chain", {"softplus_beta": 2.0})]
)
def test_a_refused_call_goes_back_to_the_engine(label, refused, served, caplog):
    call = next(call for call in CALLS if call.label == label)
    switch = partial(call.functions()[1], **call.arguments(SIZES) | refused)
    original = partial(switch.func.__wrapped__, **call.arguments(SIZES) | refused)
    torch.testing.assert_close(switch(), original(), rtol=0, atol=0)
    assert served == []
    assert f"{next(iter(refused))} is 2.0" in caplog.text
