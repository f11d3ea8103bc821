"""uv, which turns requirements into pinned packages with hashes."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernlane.engines.containers.mirror import CA_VARIABLE, read_mirror
from kernlane.engines.containers.runtime import cache_folder
from kernlane.util.errors import CannotRunError
from kernlane.util.text import say

_UV = "uv>=0.9"
_OPTIONS = (
    "--quiet",
    "--no-header",
    "--no-annotate",
    "--no-config",
    "--no-python-downloads",
    # The oldest Python that kernlane supports. One version of each package then serves every newer one.
    "--python-version=3.11",
    "--only-binary=:all:",
    "--index-strategy=unsafe-best-match",  # As pip chooses among several indexes.
)


def resolve(requirements: Sequence[str], earlier: str, what: str) -> str:
    """A lock for every platform. It keeps each version of the `earlier` lock that still fits."""
    options = ["--universal", "--fork-strategy=fewest", "--generate-hashes"]
    return _compile("\n".join(requirements), earlier, options, f"cannot lock {what}")


def check_wheels(lock: str, architecture: str, complaint: str) -> None:
    """A lock for every platform does not say that any one platform has wheels."""
    _compile(lock, "", [f"--python-platform={architecture}-manylinux_2_36"], complaint)


def _compile(requirements: str, earlier: str, options: Sequence[str], complaint: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "requirements.txt").write_text(requirements, encoding="utf-8")
        (output := Path(folder, "lock.txt")).write_text(earlier, encoding="utf-8")
        command = [_uv(), "pip", "compile", f"--python={sys.executable}", *_OPTIONS, *options]
        _call([*command, "requirements.txt", f"--output-file={output}"], complaint, folder)
        return output.read_text(encoding="utf-8")


def _uv() -> str:
    """uv is large and only `lock` needs it, so it is fetched on first use."""
    site = cache_folder() / "uv"
    folders = [str(Path(sys.executable).parent), *os.get_exec_path(), str(site / "bin")]
    if found := shutil.which("uv", path=os.pathsep.join(folders)):
        return found
    say(f"installing uv into {site}")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--only-binary=:all:"]
    _call([*pip, f"--target={site}", _UV], "lock needs uv on PATH, and pip cannot install it")
    return str(site / "bin" / "uv")


def _call(words: Sequence[str], complaint: str, folder: str | None = None) -> None:
    mirror, bundle = read_mirror(), os.environ.get(CA_VARIABLE)
    # Through the environment, since the index may hold a password.
    env = dict.fromkeys(["UV_DEFAULT_INDEX", "PIP_INDEX_URL"], mirror.index) if mirror.index else {}
    env |= dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT"], str(Path(bundle).resolve())) if bundle else {}
    done = subprocess.run(
        words,
        cwd=folder,
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        raise CannotRunError(f"{complaint}: {' '.join(mirror.redact(done.stderr).split())}")
