"""`register_cuda_ci`, and the reader that finds it and SGLang's other calls without importing a file."""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.contract.card_names import card_of_runner, card_of_suite, gpu_count, misspelling_of
from kernlane.util.errors import UsageError
from kernlane.util.text import counted
from kernlane.util.typed_data import parse

# SGLang has one function for each kind of hardware, which it calls a backend.
_FUNCTION = r"register_(cuda|cpu|amd|npu|xpu|musa|mlx)_ci"


def register_cuda_ci(
    est_time: float,
    suite: str | None = None,
    nightly: bool = False,
    disabled: str | None = None,
    *,
    stage: str | None = None,
    runner_config: str | None = None,
    in_process_group: str | None = None,
) -> None:
    """Say where the tests of this file run. The arguments are SGLang's.

    Call it at the top level, with literal arguments, once for each runner. kernlane reads the call
    from the source, so at run time it does nothing.

    Args:
        est_time: Seconds for the whole file. Shards are balanced by it until times are measured.
        suite: An older way to give a stage, whose name may hold a runner: "nightly-8-gpu-h200".
        nightly: Also belong to the stage "nightly".
        disabled: Skip the file, for this reason.
        stage: The name that `--stage` selects.
        runner_config: "4-gpu-b200", or a bare target for one GPU. By default, every GPU target.
        in_process_group: Has no effect. The setting `isolate` says which files share a process.
    """


@dataclass(frozen=True)
class Registration:
    """One call of `register_cuda_ci`, or of its like for another backend."""

    est_time: float
    suite: str | None = None
    nightly: bool = False
    disabled: str | None = None
    stage: str | None = None
    runner_config: str | None = None
    in_process_group: str | None = None
    backend: str = "cuda"

    def __post_init__(self) -> None:
        if not 0 <= self.est_time < float("inf"):
            raise ValueError(f"est_time must be a number of seconds, not {self.est_time}")

    @property
    def stages(self) -> set[str]:
        joined = self.stage and self.runner_config and f"{self.stage}-test-{self.runner_config}"  # SGLang's.
        return {
            name for name in (self.stage, self.suite, joined, "nightly" if self.nightly else None) if name
        }

    @property
    def gpus(self) -> int:
        return gpu_count(self.runner_config or self.suite or "")

    def card(self, known: Collection[str]) -> str | None:
        """The name that it gives to its card, which may be none of the known ones."""
        if self.runner_config and self.backend == "cuda":
            return card_of_runner(self.runner_config, known)
        card = card_of_suite(self.runner_config or self.suite or "", known)
        # Each backend has a "large" and a "small" runner of its own.
        return card if self.backend == "cuda" or re.search(r"\d", card or "") else None


@dataclass(frozen=True)
class Runner:
    """What a registration is matched against."""

    target: str
    gpus: int
    stage: str | None
    # Every name that a `runner_config` may use, and the target it stands for.
    aliases: dict[str, str]
    backend: str = "cuda"

    def in_stage(self, registration: Registration) -> bool:
        return self.stage is None or self.stage in registration.stages

    def objection(self, registration: Registration) -> str | None:
        """Why a file with this registration does not run here, if it does not."""
        backend, card = registration.backend, registration.card(self.aliases)
        if backend not in ("cuda", self.backend) and self.aliases.get(backend) != self.target:
            return f"registered for {backend}"
        if registration.disabled is not None:
            return f"disabled: {registration.disabled}"
        if card and self.aliases.get(card) != self.target:
            unknown = "" if card in self.aliases else f", and no target is named {card}"
            return f"registered for {registration.runner_config or registration.suite}{unknown}"
        if registration.gpus > self.gpus and not ((card or backend == "cpu") and self.gpus == 0):
            return f"registered for {counted(registration.gpus, 'GPU')}, found {self.gpus}"
        return None


def read_registrations(path: Path, runner: Runner) -> list[Registration]:
    source = path.read_bytes()
    if not re.search(_FUNCTION.encode(), source):
        return []
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return []  # Running the file reports this better.
    imported_as = {node.asname: node.name for node in ast.walk(module) if isinstance(node, ast.alias)}
    unconditional = set(_unconditional(module.body))
    registrations = []
    for call in (node.value for node in ast.walk(module) if isinstance(node, ast.Expr)):
        if not isinstance(call, ast.Call):
            continue
        name = ast.unparse(call.func).rpartition(".")[2]
        if function := re.fullmatch(_FUNCTION, imported_as.get(name, name)):
            where = f"{path}:{call.lineno}: {function[0]}"
            if call not in unconditional:
                raise UsageError(f"{where} is read without importing the file; move it to the top level")
            registrations.append(replace(_read_call(call, where), backend=function[1]))
            _refuse_misspelt_card(registrations[-1], where, runner.aliases)
    return registrations


def _unconditional(body: list[ast.stmt]) -> Iterator[ast.expr]:
    for node in body:
        if isinstance(node, ast.Expr):
            yield node.value
        elif isinstance(node, ast.Try):  # Some files guard the import and the call against ImportError.
            yield from _unconditional(node.body + node.orelse)


def _read_call(call: ast.Call, where: str) -> Registration:
    try:
        positional = [ast.literal_eval(node) for node in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        arguments = inspect.signature(register_cuda_ci).bind_partial(*positional).arguments | keywords
    except ValueError:
        raise UsageError(f"{where} is read without importing the file; give it literal values") from None
    except TypeError as error:
        raise UsageError(f"{where}: {error}; pass them by keyword") from None
    return parse(Registration, arguments, where, strict=True)


def _refuse_misspelt_card(registration: Registration, where: str, known: Collection[str]) -> None:
    """Skipped for that, a file would run nowhere."""
    if (card := registration.card(known)) and (meant := misspelling_of(card, known)):
        raise UsageError(f"{where} names the unknown target {card!r}; did you mean {meant!r}?")
