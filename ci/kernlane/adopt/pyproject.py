"""What an adopting project's own configuration says, and the settings that suit it."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernlane.adopt.survey import PIP_BUILD, Survey
from kernlane.util.errors import UsageError
from kernlane.util.typed_data import read_toml

REQUIREMENTS_FILE = "requirements-kernlane.txt"
_REQUIREMENTS_HEADER = """\
# What the tests need besides the stack's torch and Triton, for `./noxw -s cpu` and for the images.
# One package a line: an image's build sees no other file, and so not the project itself.
"""
_IN_EVERY_STACK = {"kernlane", "pytest", "pytest-xdist", "torch", "triton"}
_TEST_GROUPS = ("test", "tests", "testing")
_PYTEST_FILES = (
    "pyproject.toml",
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "tox.ini",
    "setup.cfg",
)


class Pyproject:
    """The file may be absent."""

    def __init__(self, root: Path, found: Survey) -> None:
        self._found = found
        self._path = root / "pyproject.toml"
        self._data = read_toml(self._path) if self._path.exists() else {}

    @property
    def has_settings(self) -> bool:
        return "kernlane" in self._table("tool")

    def addition(self, cards: Sequence[str]) -> bytes:
        """To follow the file's last byte, with its line ends."""
        old = self._path.read_bytes() if self._path.exists() else b""
        if self._path.exists() and not os.access(self._path, os.W_OK):
            raise UsageError(
                f"{self._path} is read-only, and needs a [tool.kernlane] table; make it writable"
            )
        text = old.decode("utf-8-sig")
        gap = "" if not text else "\n" if text.endswith("\n") else "\n\n"
        addition = (gap + self._settings(cards)).replace("\n", "\r\n" if "\r\n" in text else "\n")
        try:
            tomllib.loads(text + addition)
        except tomllib.TOMLDecodeError:
            raise UsageError(
                f"{self._path} has `tool = ...`, which cannot gain a table; write it as [tool]"
            ) from None
        return addition.encode()

    def requirements(self) -> str:
        """The project's dependencies, those of its test extra or group, and what its build needs."""
        project, extras = self._table("project"), self._table("project", "optional-dependencies")
        lists = [project.get("dependencies")]
        lists += [
            table.get(name) for table in (extras, self._table("dependency-groups")) for name in _TEST_GROUPS
        ]
        if self._found.build == PIP_BUILD:  # The build has no network, and so no isolation.
            lists.append(self._table("build-system").get("requires"))
        lines = [
            line for items in lists if isinstance(items, list) for line in items if isinstance(line, str)
        ]
        provided = {*_IN_EVERY_STACK, _package_of(str(project.get("name", "")))}
        needed = dict.fromkeys(line for line in lines if _package_of(line) not in provided)
        return _REQUIREMENTS_HEADER + "".join(f"{line}\n" for line in needed)

    def advice(self) -> Iterator[str]:
        root, project = self._path.parent, self._table("project")
        if (
            "dependencies" not in project
            or "optional-dependencies" in project
            or self._table("dependency-groups")
        ):
            yield f"check that {REQUIREMENTS_FILE} lists all that the tests import"
        if self._found.build:
            yield f"check the build that is proposed in pyproject.toml: {self._found.why_build}"
        if self._found.why_gpu:
            yield f"remove needs_gpu from pyproject.toml if the tests can pass on cpu: {self._found.why_gpu}"
        if (root / "setup.py").exists() and not self._path.exists():
            yield "pip now builds in isolation; if setup.py imports torch, install with --no-build-isolation"

    def _settings(self, cards: Sequence[str]) -> str:
        lines = ["[tool.kernlane]", f'requirements = "{REQUIREMENTS_FILE}"']
        if self._found.build:
            lines.append(f'build = "{self._found.build}"')
        if self._found.why_gpu:
            lines.append("needs_gpu = true  # The workflows then have no cpu job.")
        if self._found.build != PIP_BUILD and (folder := self._unimportable_source()):
            why = "The project is not installed where its tests run."
            lines.append(f'pytest_args = ["-o", "pythonpath={folder}"]  # {why}')
        for card in cards:
            lines += ["", f"[tool.kernlane.fleet.{json.dumps(card) if '.' in card else card}]", "shards = 1"]
        return "\n".join(lines) + "\n"

    def _unimportable_source(self) -> str | None:
        """Packages in the root are found as they are, and a project's own `pythonpath` is trusted."""
        root = self._path.parent
        files = (root / name for name in _PYTEST_FILES if (root / name).is_file())
        if any(re.search(rb"^\s*pythonpath\s*[=:]", file.read_bytes(), re.MULTILINE) for file in files):
            return None
        return next((name for name in ("src", "python") if _holds_packages(root / name)), None)

    def _table(self, *keys: str) -> dict[str, Any]:
        table = self._data
        for key in keys:
            table = inner if isinstance(inner := table.get(key), dict) else {}
        return table


def _holds_packages(folder: Path) -> bool:
    return not (folder / "__init__.py").exists() and any(folder.rglob("*.py"))


def _package_of(requirement: str) -> str:
    return re.sub(r"[_.-]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()
