"""A user moves between the kernels, the references and an engine's own operators by changing an import."""

import inspect

import pytest
from operator_table import NOT_OPERATORS

import kernlane_kernels
import kernlane_refs

FUNCTIONS = sorted({*kernlane_kernels.__all__, *kernlane_refs.__all__} - NOT_OPERATORS)


def parameters(package, function):
    return [
        (p.name, p.kind, p.default) for p in inspect.signature(getattr(package, function)).parameters.values()
    ]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_kernel_and_its_reference_share_a_signature(function):
    assert function in kernlane_kernels.__all__
    assert function in kernlane_refs.__all__
    assert parameters(kernlane_kernels, function) == parameters(kernlane_refs, function)
