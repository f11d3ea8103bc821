"""A release's sample project, as `record.py` and the tests both use it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

RELEASES = Path(__file__).parent / "releases"
BROKEN_TEST = "tests/test_answer.py::test_answer"
# Stored runs name their commit, so it must have the same hash on every machine.
_SAME_COMMIT = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "test", "EMAIL": "test@example.com", "DATE": "2026-01-01T00:00:00Z"}.items()
} | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def check_out(release, folder):
    """Make `folder` a git repository whose one commit holds the release's project."""
    shutil.copytree(release / "project", folder, dirs_exist_ok=True)
    (folder / "noxw").chmod(0o755)
    env = {"PATH": os.environ["PATH"]} | _SAME_COMMIT
    for words in (["init", "--object-format=sha1"], ["add", "--all"], ["commit", "--message", "Sample"]):
        subprocess.run(["git", *words], cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)


def break_answer(folder):
    """An edit and a new file, both uncommitted, so that only a run's record can bring the failure back."""
    (folder / "wrong.py").write_text("WRONG = 41\n")
    (folder / "answer.py").write_text("from wrong import WRONG as ANSWER\n")


def nox_sessions(folder, env):
    listing = subprocess.check_output([sys.executable, "-m", "nox", "--list"], cwd=folder, env=env, text=True)
    return sorted(re.findall(r"^[*-] (\S+)", listing, re.MULTILINE))
