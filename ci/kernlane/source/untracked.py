"""Files that git does not track yet, kept whole in the manifest so that a run can be replayed."""

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernlane.source.secrets import looks_secret
from kernlane.util.stamped_files import is_ours

_ROOM_BYTES = 4 * 2**20


@dataclass(frozen=True)
class NewFile:
    path: str
    base64: str
    executable: bool = False


def record_files(root: Path, names: Iterable[str]) -> tuple[tuple[NewFile, ...], tuple[str, ...]]:
    """The files, and the names of those left out. The project's come first, and Python before data."""
    recorded, left_out, room = [], [], _ROOM_BYTES
    for name in sorted(names, key=lambda name: (name.startswith("../"), not name.endswith(".py"))):
        path = root / name
        is_readable = os.access(path, os.R_OK) and path.is_file() and not path.is_symlink()
        if is_readable and is_ours(path):
            continue  # From a run, and no part of the source.
        if is_readable and path.stat().st_size <= room and not looks_secret(root, name):
            content = path.read_bytes()
            room -= len(content)
            recorded.append(NewFile(name, base64.b64encode(content).decode(), os.access(path, os.X_OK)))
        else:
            left_out.append(name)
    return tuple(recorded), tuple(left_out)
