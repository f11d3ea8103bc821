"""What a repository's files suggest: how it is built, and whether its tests need a card.

Nothing of the project is run, so both are guesses. Each comes with its reason, for the user to check.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PIP_BUILD = "pip install --no-build-isolation --no-deps -e ."
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu")
# Other people's code, and what a build or an install has left.
_NOT_ITS_OWN = {"3rdparty", "build", "external", "node_modules", "site-packages", "third_party", "vendor"}

_EXTENSION_IN = {
    "setup.py": re.compile(r"^[^#\n]*\b(ext_modules|skbuild)\b", re.MULTILINE),
    "pyproject.toml": re.compile(
        r"^[^#\n]*(build-backend.*(scikit_build_core|mesonpy|py_build_cmake)|\bext-modules\b)", re.MULTILINE
    ),
}
_NAMES_CUDA = re.compile(
    r"""^[^#\n]*(\.cuda\(\)|(device\w*\s*=\s*|(\.to|device)\()f?["']cuda\b)""", re.MULTILINE | re.IGNORECASE
)
# Triton has no driver where there is no card.
_ASKS_DRIVER = re.compile(r"^[^#\n]*driver\.active\.get_(active_torch_device|current_target)\(", re.MULTILINE)
_SETS_DEVICE = re.compile(r"^(device|DEVICE)\b", re.MULTILINE)
_IMPORTS_DEVICE = re.compile(r"^from (\w+)\S* import (?:.*|\([^)]*)\b(?:device|DEVICE)\b", re.MULTILINE)
_ASKS_FOR_CARD = re.compile(
    r"cuda\.(is_available|device_count)\(|requires\([^)]*\b(gpus?|ranks)\s*=|KERNLANE_TARGET"
)
_SKIP = r"(skipif|skipUnless|skipIf)\([^\n]*(\n[^\n]*)?cuda\.is_available\("
_SKIPS_WHOLE_FILE = re.compile(
    rf"^pytestmark\b.*{_SKIP}|^if not torch\.cuda\.is_available\(\):\s+pytest\.skip", re.MULTILINE
)


@dataclass(frozen=True)
class Survey:
    build: str | None = None
    why_build: str = ""
    why_gpu: str | None = None  # None if the tests seem able to pass without a card.


def survey(root: Path) -> Survey:
    files = sorted(_own_files(root))
    build, why_build = _build(root, [file for file in files if file.suffix in _COMPILED])
    cuda_source = next((file for file in files if file.suffix == ".cu"), None)
    # A build that looks for a card or a toolkit first can do without them.
    is_optional = re.search(r"if [^\n]*cuda\.is_available\(", _text(root / "setup.py"))
    if build and cuda_source and not is_optional:
        return Survey(build, why_build, f"{cuda_source} needs nvcc")
    return Survey(build, why_build, _why_tests_need_gpu(root, files))


def _own_files(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = [
            name
            for name in inner
            if not name.startswith(".")
            and name not in _NOT_ITS_OWN
            and not any(os.path.lexists(Path(folder, name, mark)) for mark in (".git", "pyvenv.cfg"))
        ]
        yield from (Path(folder, name).relative_to(root) for name in names)


def _build(root: Path, sources: list[Path]) -> tuple[str | None, str]:
    for name, pattern in _EXTENSION_IN.items():
        if pattern.search(_text(root / name)):
            return PIP_BUILD, f"{name} builds an extension"
    for name in ("GNUmakefile", "makefile", "Makefile"):
        # Many a Makefile only lints and tests.
        if sources and re.search(r"\.so\b|-shared\b", _text(root / name)):
            return "make", f"{name} builds a library"
    return None, ""


def _why_tests_need_gpu(root: Path, files: list[Path]) -> str | None:
    tests = {f: _text(root / f) for f in files if f.match("test_*.py") or f.match("*_test.py")}
    need_driver = _packages_that_need_a_driver(root, files)
    for file, text in tests.items():
        conftests = "".join(_text(root / folder / "conftest.py") for folder in file.parents)
        is_guarded = _ASKS_FOR_CARD.search(text) or (_ASKS_FOR_CARD.search(conftests) and "skip" in conftests)
        if is_guarded:
            continue
        if _NAMES_CUDA.search(text):
            return f"{file} uses CUDA without asking whether it is there"
        if _ASKS_DRIVER.search(text) or not need_driver.isdisjoint(_IMPORTS_DEVICE.findall(text)):
            return f"{file} takes its device from Triton's driver, which needs a card"
    if tests and all(map(_skips_without_gpu, tests.values())):
        return "every test skips without CUDA"
    return None


def _packages_that_need_a_driver(root: Path, files: list[Path]) -> set[str]:
    """The names of each module that sets `device` by Triton's driver, and of the folders above it."""
    texts = ((file, _text(root / file)) for file in files if file.suffix == ".py")
    return {
        name
        for file, text in texts
        if _SETS_DEVICE.search(text) and _ASKS_DRIVER.search(text) and not _ASKS_FOR_CARD.search(text)
        for name in file.with_suffix("").parts
    }


def _skips_without_gpu(text: str) -> bool:
    skips = re.findall(rf"{_SKIP}|if not torch\.cuda\.is_available\(\):\s+pytest\.skip", text)
    return bool(_SKIPS_WHOLE_FILE.search(text)) or 0 < len(re.findall(r"\bdef test", text)) <= len(skips)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
