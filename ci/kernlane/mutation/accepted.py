"""The survivors that a project has accepted, each with its reason."""

from dataclasses import dataclass

from kernlane.config.request import Request
from kernlane.contract.layout import ACCEPTED_MUTANTS
from kernlane.util.errors import UsageError, suggest
from kernlane.util.typed_data import parse, read_toml


@dataclass(frozen=True)
class _Acceptance:
    mutants: tuple[str, ...]
    reason: str
    target: str | None = None

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("reason must say why these mutants change no result")


@dataclass(frozen=True)
class _File:
    accept: tuple[_Acceptance, ...] = ()


def read_accepted(request: Request) -> dict[str, str]:
    """The reason for each mutant that is accepted on the request's target, by its id."""
    path, targets = request.project.root / ACCEPTED_MUTANTS, request.project.table.targets
    entries = parse(_File, read_toml(path), str(path), strict=True).accept if path.exists() else ()
    reasons: dict[str, str] = {}
    for entry in entries:
        if (target := (entry.target or request.target.name).lower()) not in targets:
            raise UsageError(f"{path}: the target {target!r} is unknown; {suggest(target, targets)}")
        if target == request.target.name:
            reasons |= dict.fromkeys(entry.mutants, " ".join(entry.reason.split()))
    return reasons
