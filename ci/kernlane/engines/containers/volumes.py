"""The folders that the settings' `mounts` and `caches` put into a container."""

import os
from pathlib import Path
from urllib.parse import quote

from kernlane.config.world import Volume
from kernlane.engines.containers.runtime import HOME, Mount
from kernlane.util.errors import UsageError


def user_mount(volume: Volume, root: Path) -> Mount:
    source = root / os.path.expanduser(os.path.expandvars(volume.source))  # noqa: PTH111
    if not source.exists():  # Docker would create it, empty and owned by root.
        raise UsageError(
            f"tool.kernlane.mounts: {source} does not exist; create it, or list {volume.target} under caches"
        )
    return Mount(source.resolve(), _inside(volume.target), volume.writable)


def cache_mount(place: str, store: Path) -> Mount:
    target = _inside(place)
    source = store / quote(str(target), safe="")
    source.mkdir(parents=True, exist_ok=True)
    return Mount(source, target, writable=True)


def make_home(home: Path, mounts: tuple[Mount, ...]) -> None:
    """Create the folders above each mount. An engine would leave `~/.cache` to root."""
    home.mkdir()
    for mount in mounts:
        if mount.target.is_relative_to(HOME):
            place = home / mount.target.relative_to(HOME)
            (place if mount.source.is_dir() else place.parent).mkdir(parents=True, exist_ok=True)


def _inside(place: str) -> Path:
    return HOME / place[1:].lstrip("/") if place.startswith("~") else Path(place)
