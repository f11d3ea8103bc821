"""The examples that a newcomer copies first still work."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import torch

from docs.test_links import REPOSITORY


def test_the_first_example_of_the_kernels_runs():
    page = (REPOSITORY / "docs/kernels/overview.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert "assert_matches(" in example
    env = {
        "PYTHONPATH": os.pathsep.join(str(REPOSITORY / root) for root in ("ci", "kernels", "refs")),
        "TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1",
    }
    subprocess.run([sys.executable, "-c", example], env=os.environ | env, check=True)


def test_the_tutorials_edit_still_changes_one_line_of_the_kernel(tmp_path):
    page = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8")
    *sed, kernel = shlex.split(re.search(r"^sed .*", page, re.MULTILINE)[0])
    copy = shutil.copy(REPOSITORY / kernel, tmp_path / "kernel.py")
    subprocess.run([*sed, copy], check=True)
    before, after = (file.read_bytes().splitlines() for file in (REPOSITORY / kernel, copy))
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 1
