"""Seeds, NaN-filled buffers and the tolerance used, with the real torch."""

import random

import numpy as np
import pytest
import torch

from kernlane.testing.nan_fill import NanFill
from kernlane.testing.seeding import conditions

DRAWS = {
    "test_draws.py": """
        import random, pytest

        AT_IMPORT = random.random()

        @pytest.fixture(scope="module")
        def shared(): return random.random()

        @pytest.mark.parametrize("name", "ab")
        def test_draw(name, shared):
            import numpy, torch  # Whichever test comes first imports them.

            draws = [AT_IMPORT, shared, random.random(), numpy.random.rand(), torch.rand(()).item()]
            open(f"draws-{name}", "a").write(f"{draws}\\n")
            assert torch.empty(4).isnan().all()

        def test_tolerance():
            import torch
            from kernlane import assert_matches

            assert_matches(torch.tensor([1.25]), torch.tensor([1.0]), rtol=0.5, atol=0, norm=0.5)
    """,
    "gate.py": """
        import torch
        from kernlane import assert_matches

        assert torch.empty(4).isnan().all()
        assert_matches(torch.tensor([1.125]), torch.tensor([1.0]), rtol=0.5, atol=0, norm=0.5)
    """,
}


@pytest.fixture(scope="module")
def whole_run(new_sandbox):
    sandbox = new_sandbox().write(DRAWS).configure("nan_fill = true")
    return sandbox, sandbox.run(".", "--script", "gate.py", "--seed", 3)


def test_inputs_do_not_depend_on_what_else_ran(whole_run):
    sandbox, outcome = whole_run
    assert outcome.code == 0
    assert sandbox.run("test_draws.py::test_draw[b]", "--seed", 3, out="alone").code == 0
    in_company, alone = sandbox.lines("draws-b")
    assert in_company == alone
    assert sandbox.lines("draws-a") != [alone]


def test_the_tolerance_used_reaches_the_matrix_from_tests_and_scripts(whole_run):
    _, outcome = whole_run
    shares = {
        test: cell["tolerance_used"] for test, cell in outcome.cells.items() if "tolerance_used" in cell
    }
    assert shares == {"test_draws.py::test_tolerance": 0.5, "gate.py": 0.25}
    assert "| most tolerance used | 50% |" in (outcome.out / "matrix.md").read_text()


def test_every_generator_follows_the_seed_and_the_id():
    def draws(seed, name):
        with conditions(seed, name):
            return {random.random(), np.random.rand(), torch.rand(()).item()}

    assert draws(1, "a") == draws(1, "a")
    assert draws(1, "a").isdisjoint(draws(2, "a") | draws(1, "b"))


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: torch.empty(3, requires_grad=True),
        lambda x: torch.empty_like(x, dtype=torch.bfloat16),
        lambda x: torch.empty_strided((2, 2), (1, 4)),
        lambda x: x.new_empty(3, dtype=torch.float8_e4m3fn).float(),
        lambda x: x.new_empty_strided((3,), (0,)),
    ],
)
def test_fresh_buffers_hold_nan(allocate):
    with NanFill():
        assert allocate(torch.zeros(3)).isnan().all()


def test_buffers_that_cannot_or_should_not_hold_nan_are_left_alone():
    with NanFill():
        assert torch.empty(3, dtype=torch.int32).shape == (3,)
        assert torch.empty(3, dtype=torch.float4_e2m1fn_x2).shape == (3,)
        assert not torch.empty(2**28)[2**27].isnan()
        with torch.device("meta"):
            assert torch.empty(3).is_meta


def test_under_plain_pytest_the_plugin_only_honours_its_marker(sandbox):
    suite = """
        import random, sys, pytest

        random.seed(1)
        AT_IMPORT = random.getstate()

        @pytest.mark.requires("someone", "else's marker")
        def test_untouched():
            assert random.getstate() == AT_IMPORT and "torch" not in sys.modules

        @pytest.mark.requires(gpus=1000)
        def test_skipped(): assert False
    """
    process = sandbox.write({"test_a.py": suite}).python(
        "-m", "pytest", "-p", "kernlane.testing.plugin", "-rs"
    )
    stdout, _ = process.communicate()
    assert "1 passed, 1 skipped" in stdout
    assert ": needs " in stdout
