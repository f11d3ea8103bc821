"""A private name of torch that goes away costs only its own feature."""

import importlib
import sys
from contextlib import contextmanager

import pytest
import torch
from kernel_calls import make_call
from kernel_checks import assert_right
from kernel_operators import CONV_UPDATE
from launch_probes import replays

import kernlane_kernels
from kernlane_kernels._common.runtime import replay, watch, written_views


@contextmanager
def imported_without(module, name):
    """Run a module's code again while `name` is gone, and give it back its old contents afterwards."""
    owner, _, attribute = name.rpartition(".")
    contents = vars(module).copy()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(sys.modules[owner], attribute)
            importlib.reload(module)
        yield
    finally:
        vars(module).update(contents)


@pytest.mark.parametrize(
    "name",
    [
        "torch._higher_order_ops.auto_functionalize.get_base",
        "torch._subclasses.functional_tensor.FunctionalTensorMode",
    ],
)
def test_without_torchs_functionalisation_only_a_traced_write_fails(name):
    call = make_call(CONV_UPDATE, [1])
    traced = torch.compile(kernlane_kernels.causal_conv1d_update, backend="eager")
    torch.compiler.reset()
    with imported_without(written_views, name):
        assert_right(call)
        with pytest.raises(RuntimeError, match=f"outside torch.compile.*{name.rpartition('.')[2]}"):
            traced(**call.arguments())


@pytest.mark.parametrize("name", ["_pop_torch_dispatch_stack", "_push_on_torch_dispatch_stack"])
def test_without_torchs_stack_of_modes_calls_warn_once_and_are_not_replayed(name, monkeypatch):
    call = make_call(CONV_UPDATE, [1])
    with pytest.warns(RuntimeWarning, match=name), imported_without(watch, f"torch._C.{name}"):
        monkeypatch.setattr(replay, "ENABLED", replay.is_enabled())
    with replays() as replayed:
        assert_right(call)
        assert_right(call)
    assert replayed == []
