"""The C++ recipe, as shipped and with a typo in it."""

import shutil

import pytest
from sandbox import REPOSITORY

pytestmark = pytest.mark.skipif(
    not (shutil.which("c++") and shutil.which("ninja")), reason="needs c++ and ninja"
)


@pytest.fixture
def recipe(sandbox):
    sandbox.env["PYTHONPATH"] = str(REPOSITORY / "refs")
    shutil.copytree(REPOSITORY / "recipes" / "cpp_extension", sandbox.root / "recipe")
    return sandbox


def test_the_recipe_passes(recipe):
    assert list(recipe.run().states.values()) == ["passed"]


def test_a_compile_error_is_a_failed_case_with_the_compilers_output(recipe):
    (cell,) = recipe.write({"recipe/gdn_step.cpp": "int step() { return misspelt; }"}).run().cells.values()
    assert cell["state"] == "failed"
    assert "gdn_step.cpp:1:21: error:" in cell["message"]
