"""How much work the inverse takes. Elimination makes up for a faulty iteration, so no result shows one."""

from unittest.mock import Mock

import pytest
import torch
from kernel_calls import ON_GPU
from vdn_calls import SIZE, with_spectrum

from kernlane_kernels.vdn import _kernel

# Only the interpreter lets a test watch device functions.
__test__ = not ON_GPU


@pytest.mark.parametrize(
    ("last_eigenvalue", "most_products", "eliminations"),
    [(1.01, 11, 0), (1.5, 15, 0), (30, 21, 0), (500, 25, 0), (1e5, 3, 1), (-2, 29, 1)],
)
def test_the_products_and_eliminations_of_one_matrix(
    last_eigenvalue, most_products, eliminations, monkeypatch
):
    for name in ("dot", "_invert_by_elimination"):
        monkeypatch.setattr(_kernel, name, Mock(wraps=getattr(_kernel, name)))
    with_spectrum(torch.linspace(1, last_eigenvalue, SIZE, dtype=torch.float64) - 1).run()
    assert 0 < _kernel.dot.call_count <= most_products
    assert _kernel._invert_by_elimination.call_count == eliminations
