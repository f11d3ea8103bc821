"""Store a small record where no new file has room."""

import json
from pathlib import Path
from typing import Any

from kernlane.util.stamped_files import STAMP, is_ours
from kernlane.util.typed_data import plain


def write_record_over(spare: Path, path: Path, record: Any) -> None:
    """Put the record in a spare file's blocks. If only the renaming works, it reads as damaged."""
    if is_ours(spare) and (is_ours(path) or not path.exists()):
        with spare.replace(path).open("r+", encoding="utf-8") as file:
            file.write(json.dumps(STAMP | plain(record)) + "\n")
            file.truncate()
