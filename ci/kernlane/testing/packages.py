"""The packages that are installed where the tests run."""

import importlib.metadata

from packaging.utils import canonicalize_name  # pytest depends on it.


def installed_packages() -> dict[str, str]:
    """Of two copies of a package, the one that an import finds."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # An install that was cut short leaves a folder with no metadata.
        if (metadata := distribution.metadata) and "Name" in metadata and "Version" in metadata:
            versions.setdefault(canonicalize_name(metadata["Name"]), metadata["Version"])
    return dict(sorted(versions.items()))
