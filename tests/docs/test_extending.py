"""Following the page on adding a kernel, in a copy of the repository, gives one that passes its tests."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PAGE = REPOSITORY / "docs" / "development" / "extending.md"


def follow_the_page(root):
    for language, name, block in re.findall(r"```(python|diff)\n# (\S+)\n(.*?)```", PAGE.read_text(), re.S):
        file = root / name
        if language == "python":
            file.parent.mkdir(exist_ok=True)
            file.write_text(block)
            continue
        for hunk in block.split(" ...\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert file.read_text().count(old) == 1, f"{name} no longer has the line {old}"
            file.write_text(file.read_text().replace(old, new))


def test_the_example_operator_works(tmp_path):
    for folder in ("kernels", "refs", "tests/kernels", "tests/compile"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(REPOSITORY / "pyproject.toml", tmp_path)
    (tmp_path / "ci").symlink_to(REPOSITORY / "ci")
    follow_the_page(tmp_path)

    env = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "KERNLANE_"))}
    command = [sys.executable, "-m", "pytest", "-v", "tests/kernels", "-k", "silu_mul or has_every_operator"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for test in ("strided_halves", "a_repeat_is_replayed", "a_traced_call", "share_a_signature"):
        assert re.search(rf"{test}\S* PASSED", done.stdout), done.stdout
