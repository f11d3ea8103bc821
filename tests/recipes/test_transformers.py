"""The transformers recipe, which the pinned images cannot run."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_the_recipe_passes(tmp_path):
    roots = os.pathsep.join(str(REPOSITORY / root) for root in ("ci", "kernels", "refs"))
    env = os.environ | {"PYTHONPATH": roots, "HF_HUB_OFFLINE": "1"}
    script = REPOSITORY / "recipes" / "transformers_qwen3_5" / "generate.py"
    process = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "logits = torch path" in process.stdout
