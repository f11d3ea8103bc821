"""What the recipes share: the device to run on, and a table of checks that becomes the exit code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from kernlane.testing.compare import take_tolerance_used
from kernlane.testing.quick_interpreter import speed_up_interpreter

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, by the next line.
    speed_up_interpreter()


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def indices(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Scorecard:
    """Runs every check, so that one failure hides no other."""

    def __init__(self, title: str) -> None:
        where = (
            f"full size on {torch.cuda.get_device_name()}" if ON_GPU else "no GPU: small size, interpreted"
        )
        self._table = Table("case", "check", "tolerance used", "result", title=f"{title} ({where})")
        self._failures: list[str] = []

    @property
    def passed(self) -> bool:
        return self._table.row_count > 0 and not self._failures

    @contextmanager
    def row(self, case: str, check: str) -> Iterator[None]:
        """Add a row for the `assert_matches` calls in the block."""
        try:
            yield
            result = "[green]ok"
        except AssertionError as failure:
            self._failures.append(f"{case}, {check}: {failure}")
            result = "[red]FAILED"
        used = take_tolerance_used()
        self._table.add_row(case, check, "" if used is None else f"{used:.0%}" if used else "exact", result)

    def report(self) -> int:
        """Print the table and any failures, and return the exit code."""
        console = Console()
        console.print(self._table)
        for failure in self._failures:
            console.print(failure, markup=False, highlight=False)
        return 0 if self.passed else 1
