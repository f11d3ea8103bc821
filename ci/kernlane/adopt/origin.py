"""Where a project's noxfile gets kernlane. It is not on PyPI, where its name could be anyone's."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernlane.util.errors import UsageError
from kernlane.util.installation import installed_from, without_credentials

_FORMS = "git+https://HOST/PATH@COMMIT, or the URL or path of a wheel"


def choose_origin(given: str | None, root: Path) -> str:
    """A URL for pip, or the path of a wheel that the project holds."""
    origin = installed_from() if given is None else _checked(given)
    if origin is None:
        raise UsageError(f"this kernlane does not know where it was installed from; pass --origin {_FORMS}")
    parts = urlsplit(origin)
    file = Path(unquote(parts.path))
    if parts.scheme == "file" and file.suffix == ".whl" and file.is_relative_to(root):
        return f"./{file.relative_to(root)}"
    return origin


def is_local(origin: str) -> bool:
    return urlsplit(origin).scheme.endswith("file")


def _checked(given: str) -> str:
    if given.endswith(".whl") and "://" not in given:
        if not Path(given).is_file():
            raise UsageError(f"--origin names {given}, which does not exist; check the path")
        return Path(given).resolve().as_uri()
    # Neither message echoes it, in case it holds a password.
    if not re.fullmatch(r"(git\+(ssh|https?|file)|https?|file)://[!-Z^-~]+", given):
        raise UsageError(f"write --origin as {_FORMS}")
    if without_credentials(given) != given:
        raise UsageError(
            "--origin is to be committed; leave out its login and query, and let git supply them"
        )
    return given
