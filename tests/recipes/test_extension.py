"""The C++ recipe under `kernlane run`, as shipped and with a typo in it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(
    not (shutil.which("c++") and shutil.which("ninja")), reason="needs c++ and ninja"
)


@pytest.fixture
def project(tmp_path):
    shutil.copytree(REPOSITORY / "recipes" / "cpp_extension", tmp_path / "recipe")
    (tmp_path / "pyproject.toml").write_text("[tool.kernlane]\n")
    return tmp_path


def only_cell(project):
    env = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "KERNLANE_"))}
    env["PYTHONPATH"] = os.pathsep.join(str(REPOSITORY / root) for root in ("ci", "refs"))
    run = ["run", "cpu", "--engine", "host", "--workers", "1", "--out", "out"]
    subprocess.run([sys.executable, "-m", "kernlane", *run], cwd=project, env=env, check=False)
    (row,) = json.loads((project / "out" / "matrix.json").read_text())["tests"].values()
    return row["cpu"]


def test_the_recipe_passes(project):
    assert only_cell(project)["state"] == "passed"


def test_a_compile_error_is_a_failed_case_with_the_compilers_output(project):
    (project / "recipe" / "gdn_step.cpp").write_text("int step() { return misspelt; }")
    cell = only_cell(project)
    assert cell["state"] == "failed"
    assert "gdn_step.cpp:1:21: error:" in cell["message"]
