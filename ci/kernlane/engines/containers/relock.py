"""Refresh the stacks' locks with uv, and pin their bases by digest with skopeo. `nox -s lock` runs this.

Usage: python -m kernlane.engines.containers.relock [STACK ...]
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from kernlane.config.settings import Project, load_project
from kernlane.config.targets import Stack
from kernlane.engines.containers.lockfile import BASE_PREFIX, lock_path, locked_base
from kernlane.util.errors import KernlaneError
from kernlane.util.subprocesses import ask, require

# What the test side, the recipes and a setup.py import, beside torch and Triton.
PACKAGES = ("numpy", "pytest", "pytest-xdist", "rich", "setuptools", "wheel")
# The oldest Python that kernlane supports. One version of each package then serves every newer one.
_UV = ("uv", "pip", "compile", "--quiet", "--python-version=3.11", "--only-binary=:all:", "--no-header")


def refresh(project: Project, name: str) -> None:
    stack, path = project.table.stack(name), lock_path(project, name)
    header = f"# The {name} stack, for {' and '.join(stack.architectures)}. Written by `nox -s lock`.\n"
    if stack.base:
        header += f"{BASE_PREFIX}{pinned_base(stack.base, path.read_text() if path.exists() else '')}\n"
    path.write_text(header + _resolve(stack))
    print(f"{name}: wrote {path}")


def pinned_base(base: str, old_lock: str) -> str:
    """`base` with the digest that its registry gives, or if that does not answer, as the old lock had it."""
    if "@" in base:
        return base
    try:
        # The raw document is the index of all architectures, so its digest serves each of them.
        inspect = ["skopeo", "inspect", "--raw", f"docker://{base}"]
        index = subprocess.run(inspect, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError) as error:
        why = "skopeo is not installed" if isinstance(error, OSError) else "its registry did not give it"
        print(f"the digest of {base} is left as it was: {why}", file=sys.stderr)
        return locked_base(old_lock, base)
    return f"{base}@sha256:{hashlib.sha256(index).hexdigest()}"


def _resolve(stack: Stack) -> str:
    with tempfile.TemporaryDirectory() as folder:
        wanted, lock = Path(folder, "wanted.in"), Path(folder, "lock.txt")
        wanted.write_text("\n".join([*PACKAGES, *(f"{name}=={pin}" for name, pin in stack.pins.items())]))
        options = ["--universal", "--fork-strategy=fewest", "--generate-hashes", "--no-annotate"]
        require(ask(*_UV, *options, str(wanted), f"--output-file={lock}", timeout=None), "uv cannot lock it")
        # A universal resolution does not look for wheels of any one platform.
        for architecture in stack.architectures:
            platform = f"--python-platform={architecture}-manylinux_2_36"
            require(ask(*_UV, platform, str(lock), timeout=None), f"it has no wheels for {architecture}")
        return lock.read_text()


if __name__ == "__main__":
    try:
        here = load_project(Path.cwd())
        for stack_name in sys.argv[1:] or here.table.stacks:
            refresh(here, stack_name)
    except KernlaneError as failure:
        sys.exit(f"kernlane: {failure}")
