"""Guess whether a file holds a secret. A manifest gets uploaded, so such a file stays out of it."""

import re
from pathlib import Path

# git searches with this too, so it keeps to POSIX's extended syntax.
PRIVATE_KEY = "-----BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File-[0-9]|AGE-SECRET-KEY-1[A-Z0-9]"

_NAME = re.compile(
    r"""
    .*\.(env|key|pem|p12|pfx|ppk|jks|keystore|token|tfvars|tfstate)([._~-].*)?
    | id_(rsa|dsa|ecdsa|ed25519).*
    | (?!test_)(.*[._-])?(credential|password|secret)s?([._-].*)?
    | token(\.txt|\.json)?  # No wider: kernels and their data are often named after tokens.
    | \.(aws|docker|envrc|kube|netrc|npmrc|pypirc|ssh) | kubeconfig | pip\.conf
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SEARCHED_BYTES = 2**24


def looks_secret(folder: Path, name: str) -> bool:
    """By its name, by that of a folder on the way to it, or by a private key in it."""
    if any(map(_NAME.fullmatch, Path(name).parts)):
        return True
    if not (folder / name).is_file():
        return False
    try:
        with (folder / name).open("rb") as file:
            return re.search(PRIVATE_KEY.encode(), file.read(_SEARCHED_BYTES)) is not None
    except OSError:
        return True
