"""Two ranks in a real container, which has no network and only a loopback interface."""

import sys
from pathlib import Path

import pytest
import torch

from pipeline.support.containers import SMALL_STACK

SUITE = """
    import pytest, torch, torch.distributed as dist

    @pytest.mark.requires(ranks=2)
    @pytest.mark.parametrize("expected", [(3, 3), (3, 4)], ids=["right", "wrong"])
    def test_sum(expected):
        rank = dist.get_rank()
        print("this is rank", rank)
        dist.all_reduce(total := torch.tensor([rank + 1]))
        assert total.item() == expected[rank], "the wrong sum"
        dist.barrier()
"""


def test_two_ranks_are_one_cell(contained, real_engine, small_image):
    # An image with torch takes minutes to build, so the container borrows this Python's packages.
    ask = ["python3", "-c", "import sys; print(sys.implementation.cache_tag)"]
    if (
        real_engine("run", "--rm", "--pull=never", "--network=none", f"localhost/{small_image}", *ask)
        != sys.implementation.cache_tag
    ):
        pytest.skip("the image has another version of Python, which cannot import this torch")
    packages = Path(torch.__file__).parents[1]
    settings = f'mounts = ["{packages}:/borrowed:ro"]\n[tool.pytest.ini_options]\npythonpath = ["/borrowed"]'
    outcome = contained.write({"test_a.py": SUITE}).configure(SMALL_STACK + settings).run()
    assert outcome.states == {"test_a.py::test_sum[right]": "passed", "test_a.py::test_sum[wrong]": "failed"}
    wrong = outcome.cells["test_a.py::test_sum[wrong]"]
    assert wrong["message"].startswith("rank 1: AssertionError: the wrong sum")
    assert all(f"this is rank {rank}" in wrong["output"] for rank in range(2))
