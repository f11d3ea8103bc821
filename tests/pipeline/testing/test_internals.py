"""A private name that a library drops is named in an error, and only by the feature that needs it."""

import ast
from types import SimpleNamespace

import pytest

from kernlane.testing import internals
from pipeline.support.sandbox import REPOSITORY

PASSES = "def test_plain(): pass\n"
DOCUMENTED = {"_asdict", "_exit", "_getframe"}  # Python's own, and public in spite of their names.


def without(sandbox, *names):
    """Hide the names from kernlane alone, since the libraries go on using them."""
    plugin = f"""
        from kernlane.testing import internals
        internals.getattr = lambda owner, name: getattr(owner, f"old_{{name}}" if name in {names} else name)
    """
    sandbox.env = {"PYTHONPATH": str(sandbox.root), "PYTEST_PLUGINS": "xdist.plugin,renamed"}
    return sandbox.write({"renamed.py": plugin})


def everything_said(outcome):
    return "\n".join(f"{cell.get('message')} {cell.get('output')}" for cell in outcome.cells.values())


def private_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Attribute(value=ast.Name("self")):
                pass
            case ast.Attribute(attr=name) | ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                yield from name.split(".")
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(str(name)), *_]):
                yield name


def test_no_other_module_uses_a_private_name():
    users = {
        file.name
        for file in (REPOSITORY / "ci").rglob("*.py")
        for name in private_names(file)
        if name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED
    }
    assert users - {"internals.py"} == {"quick_interpreter.py"}


def test_plain_pytest_needs_none_of_them(sandbox):
    sandbox.write({"test_a.py": PASSES})
    start = """
import sys, _pytest.config, pytest
del _pytest.config.ConftestImportFailure
from kernlane.testing import internals
del internals._reach
sys.exit(pytest.main(["-p", "kernlane.testing.plugin"]))
"""
    stdout, stderr = sandbox.python("-c", start).communicate()
    assert "1 passed" in stdout, stderr


def test_each_of_pytests_names_fails_only_the_tests_that_need_it(sandbox):
    suite = """
        import os, pytest

        @pytest.fixture(scope="module")
        def shared(): pass
        @pytest.fixture(scope="module", params=[1])
        def varied(): pass
        @pytest.fixture(scope="module")
        def crashing(): os._exit(7)

        def test_shared(shared): pass
        def test_skipped(): pytest.skip("not today")
        def test_varied(varied): pass
        def test_gave_up(): pytest.skip("out of memory")
        def test_crashing(crashing): pass
    """
    without(sandbox, "ConftestImportFailure", "_fixtureinfo", "param_index", "_use_item_location")
    outcome = sandbox.write({"test_a.py": suite}).run()
    assert {test.partition("::")[2]: state for test, state in outcome.states.items()} == {
        "test_shared": "passed",
        "test_skipped": "skipped",
        "test_varied[1]": "error",
        "test_gave_up": "crashed",
        "test_crashing": "crashed",
    }
    assert "this pytest has no param_index" in outcome.cells["test_a.py::test_varied[1]"]["message"]
    assert "this pytest has no _use_item_location" in outcome.cells["test_a.py::test_gave_up"]["message"]
    assert "this pytest has no _fixtureinfo" in outcome.cells["test_a.py::test_crashing"]["output"]


@pytest.mark.parametrize("name", ["ConftestImportFailure", "pytest_load_initial_conftests"])
def test_a_broken_conftest_names_what_is_missing(sandbox, name):
    files = {"good/test_a.py": PASSES, "bad/test_b.py": PASSES, "bad/conftest.py": "import nowhere"}
    outcome = without(sandbox, name).write(files).run("bad", "good")
    assert outcome.code != 0
    assert f"{name}, which kernlane needs to go on past a broken conftest.py" in everything_said(outcome)


@pytest.mark.parametrize("name", ["outfile", "popen", "EXIT_TIMEOUT"])
def test_a_run_that_cannot_watch_its_workers_is_not_green(sandbox, name):
    outcome = without(sandbox, name).write({"test_a.py": PASSES}).run()
    assert outcome.code != 0
    assert f"{name}, which kernlane needs to" in everything_said(outcome)


def test_a_worker_without_xdists_plugin_says_so():
    config = SimpleNamespace(pluginmanager=SimpleNamespace(get_plugins=lambda: [object()]))
    with pytest.raises(internals.MissingInternalError, match="has no WorkerInteractor"):
        internals.worker_pipe(config)


def test_an_unknown_size_of_tensor_memory_is_not_taken_for_none():
    with pytest.raises(internals.MissingInternalError, match="has no value in"):
        internals.tensor_memory_columns(SimpleNamespace(metadata=SimpleNamespace(tmem_size=None)))


def test_only_a_card_with_tensor_memory_needs_its_size(sandbox):
    cases = """
        import torch, triton, triton.language as tl

        @triton.jit
        def clear(x_ptr): tl.store(x_ptr, 0.0)

        def test_clear(): clear[(1,)](torch.empty(1))
    """
    without(sandbox, "tmem_size").write({"cases.py": cases}).configure('compile = ["cases.py"]')
    (row,) = sandbox.kernlane("compile", "h100", "b200", "--workers", 1).matrix["tests"].values()
    assert (row["compile-h100"]["state"], row["compile-b200"]["state"]) == ("passed", "failed")
    assert "this Triton has no metadata.tmem_size" in row["compile-b200"]["message"]
