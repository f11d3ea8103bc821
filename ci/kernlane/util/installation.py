"""This copy of kernlane, which is a checkout or an installed wheel."""

import json
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kernlane.util.typed_data import read_toml

PACKAGE = Path(__file__).resolve().parents[1]
_SHIPPED = PACKAGE / "shipped"
IMPORT_ROOT = PACKAGE.parent


def shipped(name: str) -> Path:
    """A file of kernlane's own repository, of those that pyproject.toml puts into the wheel."""
    return (_SHIPPED if _SHIPPED.is_dir() else IMPORT_ROOT.parent) / name


def docker_folder() -> Path:
    """The Dockerfile, the locks and the table of targets."""
    return (PACKAGE if _SHIPPED.is_dir() else IMPORT_ROOT.parent) / "docker"


def version() -> str:
    return _distribution().version if _SHIPPED.is_dir() else str(_project_table()["version"])


def dependencies() -> list[str]:
    """What the pipeline needs, without any extra."""
    if not _SHIPPED.is_dir():
        return list(_project_table()["dependencies"])
    return [requirement for requirement in _distribution().requires or () if "extra ==" not in requirement]


def _project_table() -> dict[str, Any]:
    return dict(read_toml(shipped("pyproject.toml"))["project"])


def _distribution() -> Distribution:
    """This wheel's own, though another kernlane may come first on the path."""
    return next(iter(distributions(name="kernlane", path=[str(IMPORT_ROOT)])))


def installed_from() -> str | None:
    """The URL that gives pip this very kernlane again, if the installer recorded one."""
    found: Distribution | None = next(iter(distributions(name="kernlane")), None)
    if not (text := found and found.read_text("direct_url.json")):
        return None
    record = json.loads(text)
    url = without_credentials(record["url"])
    if vcs := record.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    fragments = {
        "sha256": record.get("archive_info", {}).get("hashes", {}).get("sha256"),
        "subdirectory": record.get("subdirectory"),
    }
    return f"{url}#{'&'.join(f'{key}={value}' for key, value in fragments.items() if value)}".rstrip("#")


def without_credentials(url: str) -> str:
    """A token may stand as the user, the password or in the query. The user of ssh is no secret."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    user = f"{parts.username}@" if login and parts.scheme.endswith("ssh") else ""
    return f"{parts.scheme}://{user}{host}{parts.path}#{parts.fragment}".rstrip("#")
