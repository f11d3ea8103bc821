"""No test's expected failure excuses the teardown of a fixture that others share."""

import pytest

FIXTURE = """
import os, pytest

@pytest.fixture(scope="{scope}", autouse=True, params={params})
def pool(request):
    yield
    if request.param == 0:
        {fault}
"""
LEAK = 'raise RuntimeError("leak found")'
FAILS = "def test_it(): assert False"
XFAILS = f"@pytest.mark.xfail\n{FAILS}"


def file(test, scope="module", params=(0,), fault=LEAK):
    return FIXTURE.format(scope=scope, params=params, fault=fault) + test


@pytest.fixture(scope="module")
def outcome(new_sandbox):
    files = {
        "test_xfail.py": file(XFAILS),
        "test_xfail_of_next_value.py": file(XFAILS, params=(0, 1)),
        "test_retry_of_next_value.py": file("def test_it(): pass", params=(0, 1)),
        "test_known.py": file(FAILS),
        "test_known_crash.py": file("def test_it(): pass", fault="os._exit(3)"),
        "test_known_own_fixture.py": file(FAILS, scope="function"),
        "test_xfail_own_fixture.py": file(XFAILS, scope="function"),
    }
    known = 'known_failures = [{test = "test_known*", link = "https://example.com/1", expires = 2099-01-01}]'
    return new_sandbox().write(files).configure(known).run("--retries", 1)


@pytest.mark.parametrize(
    ("name", "value", "state"),
    [
        ("xfail", 0, "error"),
        ("xfail_of_next_value", 1, "error"),
        ("retry_of_next_value", 1, "error"),
        ("known", 0, "error"),
        ("known_crash", 0, "crashed"),
    ],
)
def test_a_shared_teardown_stays_red(outcome, name, value, state):
    cell = outcome.cells[f"test_{name}.py::test_it[{value}]"]
    assert cell["state"] == state
    assert "in the teardown of the shared fixture 'pool'" in cell["message"]


@pytest.mark.parametrize("name", ["known", "xfail"])
def test_a_tests_own_fixture_is_part_of_its_expected_failure(outcome, name):
    assert outcome.states[f"test_{name}_own_fixture.py::test_it[0]"] == "xfailed"
