"""`requires(ranks=N)`, with the real torch.distributed."""

import pytest

from kernlane.config.targets import load_table
from kernlane.preflight.hardware_checks import is_card_of
from kernlane.testing.gpu import visible_gpus
from pipeline.support.sandbox import H100, fake_gpus, is_alive

SUITE = """
    import os, signal, time, pytest, torch, torch.distributed as dist

    pytestmark = pytest.mark.requires(ranks=2)

    @pytest.fixture
    def rank():
        open("processes", "a").write(f"{os.getpid()}\\n")
        print("this is rank", dist.get_rank())
        return dist.get_rank()

    def test_sum(rank):
        total, drawn = torch.tensor([rank + 1.0]), torch.rand(1)
        dist.all_reduce(total)
        dist.broadcast(first := drawn.clone(), 0)
        assert (total.item(), first, dist.get_backend()) == (3, drawn, "gloo")
        dist.init_process_group("gloo")  # As a test that was written for torchrun does.
        dist.barrier()
        dist.destroy_process_group()

    def test_fails(rank):
        dist.barrier()
        assert rank != 1, "the wrong sum"
        time.sleep(600)

    def test_crashes(rank):
        if rank == 1: os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    def test_hangs(rank):
        if rank == 1: time.sleep(600)
        dist.barrier()

    @pytest.mark.xfail(reason="not yet")
    def test_xfails(rank):
        assert rank == 0
        time.sleep(600)

    def test_one_skips(rank):
        if rank == 1: pytest.skip("not on this rank")

    @pytest.mark.requires(gpu=True)
    def test_needs_cards(): pass
"""


@pytest.fixture(scope="module")
def ran(new_sandbox):
    sandbox = new_sandbox().write({"test_a.py": SUITE})
    cells = sandbox.run("--timeout", 8, workers=2).cells
    return sandbox, {test.removeprefix("test_a.py::test_"): cell for test, cell in cells.items()}


def test_each_test_is_one_cell(ran):
    assert {test: cell["state"] for test, cell in ran[1].items()} == {
        "sum": "passed",
        "fails": "failed",
        "crashes": "crashed",
        "hangs": "timeout",
        "xfails": "xfailed",
        "one_skips": "skipped",
        "needs_cards": "skipped",
    }


@pytest.mark.parametrize(
    ("test", "headline"),
    [
        ("fails", "rank 1: AssertionError: the wrong sum"),
        ("crashes", "rank 1 was killed by SIGKILL"),
        ("hangs", "rank 1: still running after 8 s, with rank 0 waiting in torch.distributed"),
        ("one_skips", "not on this rank"),
    ],
)
def test_the_rank_at_fault_is_named(ran, test, headline):
    assert ran[1][test]["message"].splitlines()[0] == headline


def test_every_ranks_output_is_kept_and_no_rank_is_left(ran):
    sandbox, cells = ran
    for rank in range(2):
        assert f"--- rank {rank} ---\nthis is rank {rank}" in cells["fails"]["output"]
    assert "in test_hangs" in cells["hangs"]["message"]
    assert not any(map(is_alive, sandbox.lines("processes")))


def test_plain_pytest_starts_the_ranks_too(sandbox):
    sandbox.write({"test_a.py": SUITE}).env = {"CUDA_VISIBLE_DEVICES": ""}
    process = sandbox.python("-m", "pytest", "-p", "kernlane.testing.plugin", "test_a.py::test_fails")
    stdout, _ = process.communicate()
    assert process.returncode == 1
    assert "rank 1: AssertionError: the wrong sum" in stdout
    assert "this is rank 0" in stdout


def test_each_rank_needs_a_card_of_its_own(sandbox):
    sandbox.write({"test_a.py": "import pytest\n@pytest.mark.requires(ranks=2)\ndef test_a(): pass"})
    sandbox.env = fake_gpus(H100)
    assert sandbox.run(target="h100").cells["test_a.py::test_a"]["message"] == "needs 2 GPUs, found 1"


@pytest.mark.requires(gpu=True)
def test_on_real_cards_the_ranks_use_nccl(sandbox):
    cards = visible_gpus()[:2]
    suite = f"""
        import pytest, torch, torch.distributed as dist

        @pytest.mark.requires(ranks={len(cards)})
        def test_sum():
            dist.all_reduce(total := torch.ones(1, device="cuda"))
            assert (total.item(), total.device.index) == ({len(cards)}, dist.get_rank())
            assert dist.get_backend() == "nccl"
    """
    target = next(row.name for row in load_table().targets.values() if is_card_of(row, cards[0]))
    assert sandbox.write({"test_a.py": suite}).run(target=target).states == {"test_a.py::test_sum": "passed"}
