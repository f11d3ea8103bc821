"""The packages that a project and its variant need besides the stack's."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kernlane.config.settings import Project
from kernlane.util.errors import UsageError


def requirement_lines(project: Project) -> list[str]:
    """Where the project and its variant name the same package, the variant's line stands alone."""
    shared = _lines(project.root, project.settings.requirements, "tool.kernlane.requirements")
    own = _variant_lines(project)
    replaced = {package_of(line) for line in own} - {None}
    return [line for line in shared if package_of(line) not in replaced] + own


def unmet_by(packages: Mapping[str, str], project: Project) -> tuple[str, ...]:
    """Each requirement of the variant that these installed packages do not meet."""
    return tuple(
        f"{wanted.name} {version or 'absent'}, not {wanted.specifier or 'installed'}"
        for wanted in _requirements(_variant_lines(project))
        # A marker would have to be evaluated where the tests run.
        if not wanted.marker
        and not (
            (version := packages.get(canonicalize_name(wanted.name)))
            and wanted.specifier.contains(version, prereleases=True)
        )
    )


def package_of(line: str) -> str | None:
    """None for a line that names no package, such as an option for pip."""
    return next((canonicalize_name(wanted.name) for wanted in _requirements([line])), None)


def read_setting_file(path: Path, setting: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UsageError(f"{path} cannot be read: {why}; set {setting} to a file that can") from None


def _variant_lines(project: Project) -> list[str]:
    setting = f"tool.kernlane.variants.{project.variant_name}.requirements"
    return _lines(project.root, project.variant.requirements, setting)


def _lines(root: Path, name: str | None, setting: str) -> list[str]:
    """As pip reads them: continued lines joined, and comments dropped."""
    text = read_setting_file(root / name, setting) if name else ""
    lines = (
        re.sub(r"(^|\s)#.*", "", line) for line in re.sub(r"(?m)^([^#\n]*)\\\n", r"\1", text).split("\n")
    )
    return [" ".join(line.split()) for line in lines if line.strip()]


def _requirements(lines: Iterable[str]) -> Iterator[Requirement]:
    for line in lines:
        try:
            yield Requirement(line.partition(" --")[0])
        except InvalidRequirement:
            continue
