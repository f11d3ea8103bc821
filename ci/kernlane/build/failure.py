"""A failed build as one result, which leads with the compiler's complaint."""

import re
from pathlib import Path

from kernlane.model.results import BUILD, Result, State
from kernlane.util.text import clip, describe_exit, first_line, last_line, tail

# As gcc, clang, nvcc, the linker and CMake write it. pip and make then add errors that say nothing.
_COMPLAINT = re.compile(
    r"^.*(?:\d\)?: (?:fatal )?error\b|undefined reference|\b(?:fatal|error) {2,}: |CMake Error).*",
    re.MULTILINE,
)
_EXCEPTION = re.compile(r"^ *[\w.]+Error: .*", re.MULTILINE)  # In setup.py, say.
_LINES_BEFORE = 3


def failure(code: int | None, log: Path, root: Path, limit: float) -> Result:
    """Paths are given from the project's root, since the copy that they lay in is gone."""
    output = tail(log).partition("\n")[2].replace(f"{root}/", "").strip()
    if code is None:
        message = f"the build was still running after {limit:g} s, and was killed; see build_timeout"
        return Result(BUILD, State.TIMEOUT, limit, message, clip(output), log.name)
    why = last_line(output)
    if complaint := _COMPLAINT.search(output) or _EXCEPTION.search(output):
        why = first_line(complaint[0])
        output = "\n".join(
            output.splitlines()[max(0, output.count("\n", 0, complaint.start()) - _LINES_BEFORE) :]
        )
    message = f"the build {describe_exit(code)}: {why}".removesuffix(": ")
    return Result(BUILD, State.ERROR, message=message, output=clip(output), log=log.name)
