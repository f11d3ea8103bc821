"""The noxfile that a project's `noxw` runs."""

import re
from pathlib import Path

# Beside a noxfile.py that is the project's own, `kernlane init` gives kernlane's this name.
SECOND_NOXFILE = "noxfile_kernlane.py"


def defines_session(root: Path, name: str) -> bool:
    """By its text, since it cannot be run from here: a function of that name, or `name="..."`."""
    file = next((f for f in (root / SECOND_NOXFILE, root / "noxfile.py") if f.is_file()), None)
    definition = rf"""^\s*def {name}\s*\(|^[^#\n]*\bname\s*=\s*["']{name}["']"""
    return file is not None and bool(re.search(definition, file.read_text(errors="replace"), re.MULTILINE))
