"""kernlane's sessions, which `./noxw -l` lists. Arguments after `--` go to the session's command."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import nox

# A git URL with a commit, or a wheel. Never the bare name: kernlane is not on PyPI.
KERNLANE = "git+file:///kernlane"

ROOT = Path(__file__).resolve().parent
SITE = ROOT / ".nox" / "kernlane"


def install_kernlane() -> None:
    stamp, wanted = SITE / "installed", KERNLANE
    if KERNLANE.startswith("./") and (ROOT / KERNLANE).is_file():  # A new wheel may have the old one's name.
        wanted += hashlib.sha256((ROOT / KERNLANE).read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(SITE, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, "--no-deps", "--target", SITE, KERNLANE], cwd=ROOT):
        sys.exit(f"cannot install kernlane from {KERNLANE}; check KERNLANE in {__file__}")
    stamp.write_text(wanted)


with Path(__file__).open() as lock:  # Shards of one checkout may start together.
    fcntl.flock(lock, fcntl.LOCK_EX)
    install_kernlane()
sys.path.insert(0, str(SITE))

from kernlane.sessions import add_sessions  # noqa: E402

nox.options.sessions = ["cpu"]
add_sessions(ROOT)
