"""`register_cuda_ci`, and the reader that finds its calls in a file without importing it."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernlane.util.errors import UsageError, suggest
from kernlane.util.text import counted
from kernlane.util.typed_data import parse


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
        suite: An older name for `stage`.
        nightly: Also belong to the stage "nightly".
        disabled: Skip the file, for this reason.
        stage: The name that `--stage` selects.
        runner_config: "4-gpu-b200", or a bare target for one GPU. By default, every GPU target.
        in_process_group: Has no effect, since kernlane's workers always run many files.
    """


@dataclass(frozen=True)
class Registration:
    """One call of `register_cuda_ci`."""

    est_time: float
    suite: str | None = None
    nightly: bool = False
    disabled: str | None = None
    stage: str | None = None
    runner_config: str | None = None
    in_process_group: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.est_time < float("inf"):
            raise ValueError(f"est_time must be a number of seconds, not {self.est_time}")

    @property
    def stages(self) -> set[str]:
        return {name for name in (self.stage, self.suite, "nightly" if self.nightly else None) if name}

    @property
    def gpus(self) -> int:
        count = re.search(r"(\d+)-gpu", (self.runner_config or self.suite or "").lower())
        return int(count[1]) if count else 1

    @property
    def target(self) -> str | None:
        return self.runner_config and self.runner_config.lower().rpartition("-gpu-")[2]


@dataclass(frozen=True)
class Runner:
    """What a registration is matched against."""

    target: str
    gpus: int
    stage: str | None
    # Every name that a `runner_config` may use, and the target it stands for.
    aliases: dict[str, str]

    def in_stage(self, registration: Registration) -> bool:
        return self.stage is None or self.stage in registration.stages

    def objection(self, registration: Registration) -> str | None:
        """Why a file with this registration does not run here, if it does not."""
        if registration.disabled is not None:
            return f"disabled: {registration.disabled}"
        if registration.target and self.aliases[registration.target] != self.target:
            return f"registered for {registration.runner_config}"
        if registration.gpus > self.gpus and not (registration.target and self.gpus == 0):
            return f"registered for {counted(registration.gpus, 'GPU')}, found {self.gpus}"
        return None


def read_registrations(path: Path, runner: Runner) -> list[Registration]:
    source = path.read_bytes()
    if b"register_cuda_ci" not in source:
        return []
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return []  # Running the file reports this better.
    names = {"register_cuda_ci"} | {
        node.asname
        for node in ast.walk(module)
        if isinstance(node, ast.alias) and node.name == "register_cuda_ci" and node.asname
    }
    statements = [node.value for node in ast.walk(module) if isinstance(node, ast.Expr)]
    calls = [
        call
        for call in statements
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in names
    ]
    unconditional = set(_unconditional(module.body))
    if nested := next((call for call in calls if call not in unconditional), None):
        where = f"{path}:{nested.lineno}: register_cuda_ci"
        raise UsageError(f"{where} is read without importing the file; move it to the top level")
    return [_read_call(call, f"{path}:{call.lineno}: register_cuda_ci", runner) for call in calls]


def _unconditional(body: list[ast.stmt]) -> Iterator[ast.expr]:
    for node in body:
        if isinstance(node, ast.Expr):
            yield node.value
        elif isinstance(node, ast.Try):  # Some files guard the import and the call against ImportError.
            yield from _unconditional(node.body + node.orelse)


def _read_call(call: ast.Call, where: str, runner: Runner) -> Registration:
    try:
        positional = [ast.literal_eval(node) for node in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        arguments = inspect.signature(register_cuda_ci).bind_partial(*positional).arguments | keywords
    except ValueError:
        raise UsageError(f"{where} is read without importing the file; give it literal values") from None
    except TypeError as error:
        raise UsageError(f"{where}: {error}; pass them by keyword") from None
    registration = parse(Registration, arguments, where, strict=True)
    if (target := registration.target) and target not in runner.aliases:
        raise UsageError(f"{where} names the unknown target {target!r}; {suggest(target, runner.aliases)}")
    return registration
