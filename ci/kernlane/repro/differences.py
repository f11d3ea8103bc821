"""What two runs had in common, and what not: source, stack, machine and settings. All pure."""

from kernlane.model.hardware import Machine
from kernlane.model.manifest import Image, Manifest

Facts = dict[str, str]


def machine_facts(machine: Machine) -> Facts:
    card = machine.gpus[0].name if machine.gpus else "none"
    return {"card": card, "driver": machine.driver or "none", "CPU": machine.architecture}


def stack_facts(engine: str, image: Image | None, versions: dict[str, str]) -> Facts:
    return {"engine": engine, "image": image.name if image else "none", **versions}


def differing(then: Facts, now: Facts) -> list[str]:
    return [
        f"{name} was {then.get(name, 'absent')}, is {now.get(name, 'absent')}"
        for name in then | now
        if then.get(name) != now.get(name)
    ]


def rebuilt(then: Image | None, now: Image | None) -> list[str]:
    """The same inputs can give other system packages, and a base that is not pinned by digest can move."""
    if then and now and then.name == now.name and then.id != now.id:
        return [f"the image was rebuilt or converted: its id was {then.id[:12]}, is {now.id[:12]}"]
    return []


def compare_runs(good: Manifest, bad: Manifest) -> dict[str, list[str]]:
    # The first release recorded only the main packages.
    stacks = (
        stack_facts(run.engine, run.image, (good.packages and bad.packages and run.packages) | run.versions)
        for run in (good, bad)
    )
    return {
        "source": [] if good.source.same_as(bad.source) else [f"was {good.source}, is {bad.source}"],
        "stack": differing(*stacks) + rebuilt(good.image, bad.image),
        "machine": differing(machine_facts(good.machine), machine_facts(bad.machine)),
        "settings": differing(_settings(good), _settings(bad)),
    }


def _settings(run: Manifest) -> Facts:
    return {
        "seed": str(run.selection.seed),
        "timeout": f"{run.timeout:g} s",
        "sanitizer": run.sanitize or "none",
        "pytest's arguments": " ".join(run.selection.pytest_args) or "none",
        "variant": run.variant or "none",
        "build": run.build or "none",
        "passed variables": " ".join(run.passed_env) or "none",
        **{f"${name}": value for name, value in run.env.items()},
    }
