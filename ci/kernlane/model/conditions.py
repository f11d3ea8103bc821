"""The conditions that a shard ran under. Results of different ones never count as one run's. All pure."""

import hashlib
import json
import shlex
from collections.abc import Sequence

from kernlane.model.manifest import Manifest

Conditions = dict[str, str]
_MOST_NAMED = 5


def conditions_of(manifest: Manifest) -> Conditions:
    """Which tests ran, and on which machine, is no part of them."""
    selection = manifest.selection
    settings = {
        "variant": manifest.variant,
        "stack": manifest.target.stack,
        "sanitizer": manifest.sanitize,
        "stage": selection.stage,
        "seed": str(selection.seed),
        "pytest's arguments": shlex.join(selection.pytest_args),
    }
    return {
        **{name: value for name, value in settings.items() if value},
        **{f"${name}": value for name, value in manifest.env.items()},
        **manifest.packages,
        **manifest.versions,
        **({"the image": manifest.image.name} if manifest.image else {}),
    }


def fingerprint(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(conditions_of(manifest), sort_keys=True).encode()).hexdigest()


def contrast(manifests: Sequence[Manifest]) -> str:
    """What sets these runs apart, such as "einops: 0.7.0 or 0.8.1", with the values in their order."""
    runs = [conditions_of(manifest) for manifest in manifests]
    values = {name: [run.get(name, "none") for run in runs] for each in runs for name in each}
    named = [f"{name}: {' or '.join(seen)}" for name, seen in values.items() if len(set(seen)) > 1]
    more = [f"and {len(named) - _MOST_NAMED} more"] if len(named) > _MOST_NAMED else []
    return ", ".join(named[:_MOST_NAMED] + more)
