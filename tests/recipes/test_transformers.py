"""The transformers recipe, which the pinned images cannot run."""

import os
from importlib.util import find_spec

import pytest
from sandbox import REPOSITORY


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_the_recipe_passes(sandbox):
    roots = os.pathsep.join(str(REPOSITORY / root) for root in ("kernels", "refs"))
    sandbox.env = {"PYTHONPATH": roots, "HF_HUB_OFFLINE": "1"}
    process = sandbox.python(REPOSITORY / "recipes" / "transformers_qwen3_5" / "generate.py")
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stdout + stderr
    assert "logits = torch path" in stdout
