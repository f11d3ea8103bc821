"""The conditions that a shard ran under. Results of different ones never count as one run's. All pure."""

import hashlib
import json
import shlex
from collections.abc import Sequence

from kernlane.model.manifest import Manifest

Conditions = dict[str, str]
_MOST_NAMED = 5


def conditions_of(manifests: Sequence[Manifest]) -> list[Conditions]:
    """Of each shard. Packages can be compared only if all have recorded theirs."""
    with_packages = all(manifest.packages for manifest in manifests)
    return [
        _settings(manifest) | (manifest.packages if with_packages else {}) | manifest.versions
        for manifest in manifests
    ]


def fingerprint(conditions: Conditions) -> str:
    return hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()[:8]


def contrast(runs: Sequence[Conditions]) -> str:
    """What sets these runs apart, such as "einops is 0.7.0 or 0.8.1", with the values in the runs' order."""
    values = {name: [run.get(name, "absent") for run in runs] for each in runs for name in each}
    named = [f"{name} is {' or '.join(seen)}" for name, seen in values.items() if len(set(seen)) > 1]
    more = [f"and {len(named) - _MOST_NAMED} more"] if len(named) > _MOST_NAMED else []
    return ", ".join(named[:_MOST_NAMED] + more)


def _settings(manifest: Manifest) -> Conditions:
    """Which tests were named, and which machine ran them, is no part of them."""
    selection = manifest.selection
    settings = {
        "the variant": manifest.variant,
        "the stack": manifest.target.stack,
        "the sanitizer": manifest.sanitize,
        "the stage": selection.stage,
        "the seed": str(selection.seed),
        "the list of pytest's arguments": selection.pytest_args and repr(shlex.join(selection.pytest_args)),
        "the image": manifest.image and manifest.image.name,
    }
    variables = {f"${name}": repr(value) for name, value in manifest.env.items()}
    return {name: value for name, value in settings.items() if value} | variables
