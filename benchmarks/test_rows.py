"""Every row, as a benchmark of `kernlane bench`."""

import os
from collections.abc import Callable
from importlib.util import find_spec

import pytest

from kernlane.testing.bench import Bench
from kernlane_kernels._common.runtime.replay import RECORDS

from . import conv, decode, logged, nsa, prefill, vdn
from .case import PEER_MODULES, Row

# The rows whose peers autotune for longest come first, so that they do so side by side.
ROWS = [*prefill.ROWS, *conv.ROWS, *decode.ROWS, *logged.ROWS, *nsa.ROWS, *vdn.ROWS]


@pytest.mark.requires(gpu=True)
@pytest.mark.timeout(1200)  # FLA autotunes for minutes.
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_row(bench: Bench, row: Row) -> None:
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"  # Or FLA hands its calls to other libraries.
    case = row.build()

    def unrecorded(_: int) -> Callable[[], object]:
        RECORDS.clear()
        return case.ours

    bench(
        case.ours,
        name=row.name,
        check=case.check,
        peers={n: p for n, p in case.peers.items() if n not in PEER_MODULES or find_spec(PEER_MODULES[n])},
        bytes_moved=case.bytes_moved,
        flops=case.flops,
        mean=case.mean,
        new_shape=case.shortened or unrecorded,
    )
