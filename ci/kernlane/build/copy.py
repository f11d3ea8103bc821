"""A copy of a checkout, and the way from a path in the one to the same path in the other."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from kernlane.util.git import list_files


@dataclass(frozen=True)
class Copy:
    checkout: Path  # The project's root in the user's checkout.
    root: Path  # The same in the copy.
    top: Path  # Of the copy's repository, which may hold more than the project.

    def place_of(self, path: Path) -> Path:
        """The copy of a path in the checkout. An ignored folder, as of installed packages, has none."""
        real, top = Path(os.path.realpath(path)), self._top_above(self.checkout)
        if not real.is_relative_to(top):
            return path
        copy = self.top / real.relative_to(top)
        if copy.exists() or not real.exists():
            return copy
        is_source = list_files(top, "--cached", "--others", "--exclude-standard", "--", f":(literal){real}")
        return copy if is_source else path

    def is_in_checkout(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._top_above(self.checkout))

    def redirect(self, argument: str, recorded_root: str | None = None) -> str:
        """Point an argument's absolute paths at the copy, if they lead into this checkout or the run's."""
        tops = {self._top_above(Path(root)) for root in (self.checkout, recorded_root or self.checkout)}
        paths = [Path(path) for path in re.findall(r"/[^:,=]*", argument)]
        links = {up for path in paths for up in (path, *path.parents) if Path(os.path.realpath(up)) in tops}
        spellings = "|".join(re.escape(str(top)) for top in sorted(tops | links, reverse=True))
        pattern = rf"(^|^-\w|[\s:,=@])(?:{spellings})(?=$|[\s:,/])"
        return re.sub(pattern, lambda match: f"{match[1]}{self.top}", argument)

    def _top_above(self, root: Path) -> Path:
        """The top of the repository in which the project's root is this."""
        return Path(os.path.normpath(root / os.path.relpath(self.top, self.root)))


def anchor_mount(mount: str, root: Path) -> str:
    """One of the `mounts`, with a relative source read from `root`. A copy lacks what git ignores."""
    return mount if mount.startswith(("/", "~", "$")) else f"{root}/{mount}"
