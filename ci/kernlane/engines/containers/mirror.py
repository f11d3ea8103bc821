"""A package index and a private CA for builds: read from the environment, and passed as secrets."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from kernlane.util.errors import UsageError

INDEX_VARIABLE = "KERNLANE_INDEX_URL"
CA_VARIABLE = "KERNLANE_CA_BUNDLE"
_TOKEN_LENGTH = 16  # A part of the URL that is this long may be a token, wherever it stands.


@dataclass(frozen=True)
class Mirror:
    index: str
    certificates: bytes

    def secrets(self) -> dict[str, bytes]:
        """What a Dockerfile finds under /run/secrets."""
        pip = ["[global]", "disable-pip-version-check = true", "no-input = true"]
        pip += [f"index-url = {self.index}"] if self.index else []
        pip += ["cert = /run/secrets/ca"] if self.certificates else []
        return {"pip": "\n".join(pip).encode() + b"\n", "ca": self.certificates}

    def redact(self, text: str) -> str:
        """Hide the login of every URL, a proxy's too, and the index's secrets even outside a URL."""
        plain = {unquote(secret) for secret in self._url_secrets()}
        spellings = {*self._url_secrets(), *plain, *(quote(secret) for secret in plain)}
        for secret in sorted(spellings, key=len, reverse=True):
            text = text.replace(secret, "****")
        return re.sub(r"(https?://)[^/\s]+@", r"\1****@", text)

    def _url_secrets(self) -> list[str]:
        login, _, address = self.index.partition("://")[2].rpartition("@")
        user, _, password = login.partition(":")
        parts = [user, *re.split("[/?&=]", address)[1:]]
        return list(filter(None, [password or user, *(part for part in parts if len(part) >= _TOKEN_LENGTH)]))


def read_mirror() -> Mirror:
    index, bundle = os.environ.get(INDEX_VARIABLE, ""), os.environ.get(CA_VARIABLE)
    if index and not re.fullmatch(r"https?://\S+", index):
        raise UsageError(f"{INDEX_VARIABLE} is no URL; set it to one such as https://HOST/simple")
    try:
        return Mirror(index, Path(bundle).read_bytes() if bundle else b"")
    except OSError as error:
        raise UsageError(
            f"{bundle} cannot be read: {error.strerror}; set {CA_VARIABLE} to a PEM file"
        ) from None
