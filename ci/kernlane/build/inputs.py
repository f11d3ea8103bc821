"""What goes into a build beside its source: the command, its variables and the tools."""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernlane.config.request import Request
from kernlane.config.targets import Target
from kernlane.engines.base import Engine
from kernlane.engines.host import HostEngine
from kernlane.util.installation import IMPORT_ROOT
from kernlane.util.stamped_files import FORMAT

_DEFAULTS = {
    # The build gets the stack's packages, and no others: pip would fetch another torch to build against.
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards.
    "PIP_NO_DEPS": "1",
    "PIP_USER": "0",
    "PIP_VERBOSE": "1",  # Or a build that hangs would show nothing of its compiler.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PYTHONUNBUFFERED": "1",
    "SETUPTOOLS_SCM_PRETEND_VERSION": "0.0.0",  # The copy has no .git to read a version from.
}
# On the host a build inherits every variable. These are the ones that compilers are known to read.
_TOOL_VARIABLE = re.compile(
    r"CC|CXX|CUDACXX|(C|CXX|CPP|LD|CUDA)FLAGS|(CUDA|ROCM)_(HOME|PATH)|(CMAKE|SKBUILD|NVCC)_.*"
    r"|(C_INCLUDE_|CPLUS_INCLUDE_|C|LIBRARY_)PATH"
)
_TOOLS = ("cc", "c++", "nvcc", "hipcc")


def variables(request: Request) -> dict[str, str]:
    """The project's `env` has the last word."""
    return _DEFAULTS | _architecture(request.target) | dict(request.world.env)


def _architecture(target: Target) -> dict[str, str]:
    if target.gfx:
        return {"PYTORCH_ROCM_ARCH": target.gfx}
    if not target.capability:
        return {}
    major, minor = target.capability
    return {
        "TORCH_CUDA_ARCH_LIST": f"{major}.{minor}",
        "CUDAARCHS": f"{major}{minor}",  # CMake's.
        "FORCE_CUDA": "1",  # Without it, many a setup.py that sees no card leaves its kernels out.
    }


def build_key(request: Request, engine: Engine, top: Path, source_digest: str, hidden: list[str]) -> str:
    settings, root = request.project.settings, request.project.root.relative_to(top)
    tools = _host_tools(engine, top) if isinstance(engine, HostEngine) else engine.image and engine.image.id
    inputs = [FORMAT, source_digest, root, settings.build, variables(request), request.kind, tools, hidden]
    text = json.dumps([platform.machine(), *inputs], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _host_tools(engine: HostEngine, top: Path) -> list[object]:
    """What an image's id stands for in a container."""
    others = [entry for entry in engine.python_path if entry != IMPORT_ROOT]
    # The names of these folders hold each package's version.
    sites = [*others, *(Path(entry) for entry in sys.path if entry.endswith("-packages"))]
    packages = sorted(info.name for site in sites for info in site.glob("*.dist-info"))
    compilers = [Path(found).resolve() for tool in _TOOLS if (found := shutil.which(tool))]
    return [
        sys.prefix,
        sys.version,
        [entry for entry in others if not entry.resolve().is_relative_to(top)],
        packages,
        [(compiler, compiler.stat().st_mtime) for compiler in compilers],
        {name: value for name, value in os.environ.items() if _TOOL_VARIABLE.fullmatch(name)},
    ]


def editable_installs() -> Iterator[tuple[str, Path]]:
    """Each package that this Python imports from a working folder, with that folder."""
    for package in importlib.metadata.distributions():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield package.name, Path(unquote(urlsplit(origin["url"]).path)).resolve()
