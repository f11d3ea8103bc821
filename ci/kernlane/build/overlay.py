"""Run the build command in a virtual environment that is laid over this Python.

Usage: python -m kernlane.build.overlay WORK_FOLDER CCACHE_FOLDER COMMAND [PACKAGE...]

The environment sees all of this Python's packages, and takes whatever the command installs. The named
packages are hidden from it. This runs in the user's image, so it needs only the standard library.
"""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions, entry_points
from pathlib import Path

VENV, SEARCH_PATH = "venv", "search-path.txt"  # In the work folder.
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++")
_PIP_ELSEWHERE = ("PIP_PREFIX", "PIP_PYTHON", "PIP_ROOT", "PIP_TARGET")
_SCRIPT = """#!/usr/bin/env python3
import pkgutil, sys
if __name__ == "__main__":
    sys.exit(pkgutil.resolve_name({!r})())
"""


def main(work: Path, ccache: Path, command: str, hidden: list[str]) -> int:
    home = work / VENV
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    _inherit_packages(packages, hidden, work / "packages-before")
    _inherit_scripts(home / "bin")
    search_path = os.pathsep.join([str(home / "bin"), str(Path(sys.executable).parent), *os.get_exec_path()])
    (work / SEARCH_PATH).write_text(search_path, encoding="utf-8")
    (scratch := work / "tmp").mkdir()
    env = {name: value for name, value in os.environ.items() if name not in _PIP_ELSEWHERE} | {
        "PATH": search_path,
        "VIRTUAL_ENV": str(home),
        "GIT_CEILING_DIRECTORIES": str(work),  # The cache may lie in some other repository.
        # What a killed build leaves in these, such as torch's lock file, goes with its folder.
        "TMPDIR": str(scratch),
        "TORCH_EXTENSIONS_DIR": str(work / "torch-extensions"),
    }
    if program := shutil.which("ccache"):
        env = _with_ccache(env, program, work, ccache)
    # Without -e, only the last line of a command of several would count.
    code = subprocess.call(["sh", "-ec", command], env=env)
    shutil.rmtree(scratch, ignore_errors=True)
    built = [package.name for package in distributions(path=[str(packages)])]
    _inherit_packages(packages, [*hidden, *built], work / "packages")
    return 128 - code if code < 0 else code


def _inherit_packages(packages: Path, hidden: Iterable[str], stand_ins: Path) -> None:
    """An installed copy of the project is hidden, or tests could import it in place of the build."""
    sites = dict.fromkeys(p for p in sys.path if p in (*site.getsitepackages(), site.getusersitepackages()))
    names = set(map(_normal, hidden))
    seen = [_without(Path(folder), names, stand_ins / str(number)) for number, folder in enumerate(sites)]
    # Python reads these files in order of name, and what the build installs must come first.
    (packages / "~inherited.pth").write_text(
        "".join(f"import site; site.addsitedir({str(folder)!a})\n" for folder in seen), encoding="ascii"
    )


def _without(folder: Path, names: set[str], stand_in: Path) -> Path:
    """The folder of packages, or if it has any of these, a folder of links to all the rest."""
    installed = list(distributions(path=[str(folder)]))
    if not (unwanted := [package for package in installed if _normal(package.name or "") in names]):
        return folder
    hidden = _entries(unwanted) - _entries(package for package in installed if package not in unwanted)
    stand_in.mkdir(parents=True)
    for entry in folder.iterdir():
        if entry.name not in hidden:
            (stand_in / entry.name).symlink_to(entry)
    return stand_in


def _entries(packages: Iterable[Distribution]) -> set[str]:
    records = (package.read_text("RECORD") or "" for package in packages)
    return {entry for record in records for entry in re.findall(r"^[^/,\n]+", record, re.MULTILINE)}


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _inherit_scripts(folder: Path) -> None:
    """So that `pip` installs into the environment, and `torchrun` imports from it."""
    for script in entry_points(group="console_scripts"):
        if not (path := folder / script.name).exists():
            path.write_text(_SCRIPT.format(f"{script.module}:{script.attr}"), encoding="utf-8")
            path.chmod(0o755)


def _with_ccache(env: dict[str, str], program: str, work: Path, cache: Path) -> dict[str, str]:
    """ccache stands in for a compiler when it is called by that compiler's name."""
    (links := work / "ccache-links").mkdir()
    pythons = [sysconfig.get_config_var(name).partition(" ")[0] for name in ("CC", "CXX")]
    for name in {*_COMPILERS, *pythons}:
        if shutil.which(name) and "/" not in name:
            (links / name).symlink_to(program)
    defaults = {
        "CCACHE_DIR": str(cache),
        # Each source is built in another folder, which must not count.
        "CCACHE_BASEDIR": str(work),
        "CCACHE_NOHASHDIR": "1",
        "CMAKE_CUDA_COMPILER_LAUNCHER": program,
    }
    return defaults | env | {"PATH": f"{links}{os.pathsep}{env['PATH']}"}


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:]))
