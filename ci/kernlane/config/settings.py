"""The project under test, and its `[tool.kernlane]` settings."""

import datetime
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernlane.config.columns import column_name
from kernlane.config.targets import Rows, TargetTable, load_table
from kernlane.config.variants import DEFAULT, Variant, checked_variants
from kernlane.config.world import World
from kernlane.util.errors import UsageError, suggest
from kernlane.util.typed_data import parse, read_toml

MAX_SECONDS = 1_000_000
MAX_RETRIES = 100
MAX_PERCENT = 1000
# Where there is no pyproject.toml, the nearest of these marks the root.
_OTHER_ROOT_MARKS = ("pytest.toml", "pytest.ini", ".pytest.ini", "tox.ini", "setup.cfg", ".git")


def covers(pattern: str, test_id: str) -> bool:
    """The pattern is an id, or a folder, file or function that holds it. Only `*` is special in it."""
    expression = ".*".join(map(re.escape, pattern.removeprefix("./").rstrip("/").split("*")))
    return re.match(rf"{expression}($|::|\[|/)", test_id) is not None


@dataclass(frozen=True)
class KnownFailure:
    test: str
    link: str
    expires: datetime.date
    target: str | None = None
    stack: str | None = None

    def __post_init__(self) -> None:
        if not (self.test.strip() and self.link.strip()):
            raise ValueError("test and link must not be empty")

    def covers(self, test_id: str) -> bool:
        return covers(self.test, test_id)


@dataclass(frozen=True)
class Pool:
    """The runners or nodes that a fleet has of one target."""

    shards: int | None = None
    gpus: int = 1  # For each shard, under Slurm.
    runs_on: tuple[str, ...] = ()
    sbatch: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()  # Besides the run that has none.
    engine: str | None = None

    def __post_init__(self) -> None:
        for name in ("shards", "gpus"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"{name} must be 1 or more, not {count}")
        if stray := next((word for word in self.sbatch if not word.startswith("-")), None):
            raise ValueError(f"sbatch has the stray word {stray!r}; write each option as --NAME=VALUE")


@dataclass(frozen=True)
class Settings:
    paths: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()
    compile: tuple[str, ...] = ()
    bench: tuple[str, ...] = ()
    build: str | None = None
    build_timeout: float = 3600
    pytest_args: tuple[str, ...] = ()
    shards: int | None = None
    timeout: float = 300
    startup_timeout: float = 300
    retries: int = 0
    fail_undeclared_skips: bool = False
    fail_slower_benchmarks: bool = False
    fail_new_spills: bool = False
    bench_threshold: float = 3
    history_runs: int | None = None
    nan_fill: bool = False
    isolate: str = "none"
    requirements: str | None = None
    registry: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    network: bool = False
    needs_gpu: bool = False
    always_run: tuple[str, ...] = ()
    variants: dict[str, Variant] = field(default_factory=dict)
    known_failures: tuple[KnownFailure, ...] = ()
    fleet: dict[str, Pool] = field(default_factory=dict)
    targets: Rows = field(default_factory=dict)
    stacks: Rows = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.shards is not None and self.shards < 1:
            raise ValueError(f"shards must be 1 or more, not {self.shards}")
        if self.build is not None and (not self.build.strip() or "\0" in self.build):
            raise ValueError('build must be a shell command, such as "make"; leave it out to build nothing')
        if self.isolate not in (choices := ("none", "file", "test")):
            raise ValueError(f"isolate cannot be {self.isolate!r}; {suggest(self.isolate, choices)}")
        if self.history_runs is not None and self.history_runs < 2:
            raise ValueError(f"history_runs must be 2 or more, not {self.history_runs}")
        if self.registry is not None and not re.fullmatch(r"\w[\w.-]*(:\d+)?(/[a-z0-9_.-]+)*", self.registry):
            raise ValueError("write registry as HOST[:PORT][/PATH], with no scheme and no password")
        for name in ("timeout", "startup_timeout", "build_timeout"):
            if not 0 < (seconds := getattr(self, name)) <= MAX_SECONDS:
                raise ValueError(f"{name} must be above 0 and at most {MAX_SECONDS} seconds, not {seconds}")
        if not 0 <= self.retries <= MAX_RETRIES:
            raise ValueError(f"retries must be from 0 to {MAX_RETRIES}, not {self.retries}")
        if not 0 <= self.bench_threshold <= MAX_PERCENT:
            raise ValueError(f"bench_threshold must be from 0 to {MAX_PERCENT}, not {self.bench_threshold}")
        self.world({})

    def world(self, more_env: dict[str, str]) -> World:
        return World(self.env | more_env, self.pass_env, self.mounts, self.caches, self.network)


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings
    table: TargetTable
    variant_name: str | None = None

    @property
    def variant(self) -> Variant:
        """Without one, a variant that changes nothing."""
        return self.settings.variants[self.variant_name] if self.variant_name else Variant()

    def with_variant(self, name: str | None) -> "Project":
        """With the variant's variables and pytest's arguments laid over the project's."""
        if name is None or name.lower() == DEFAULT:
            return self
        if (variant := self.settings.variants.get(name.lower())) is None:
            fix = suggest(name, self.settings.variants)
            raise UsageError(f"[tool.kernlane.variants] has no {name!r}; {fix}")
        env, arguments = self.settings.env | variant.env, self.settings.pytest_args + variant.pytest_args
        try:
            settings = replace(self.settings, env=env, pytest_args=arguments)
        except ValueError as error:
            raise UsageError(f"tool.kernlane.variants.{name}: {error}") from None
        return replace(self, settings=settings, variant_name=name.lower())

    def stack_of(self, target: str) -> str:
        return self.variant.stack or self.table.find(target).stack

    def column(
        self,
        target: str,
        stack: str | None = None,
        sanitize: str | None = None,
        *,
        compile_only: bool = False,
    ) -> str:
        return column_name(
            target,
            None if stack == self.stack_of(target) else stack,
            None if sanitize == self.variant.sanitize else sanitize,
            variant=self.variant_name,
            compile_only=compile_only,
        )


def load_project(start: Path) -> Project:
    """The project at or above `start`, or else `start` with defaults."""
    start = start.resolve()
    root = _nearest(start, ["pyproject.toml"]) or _nearest(start, _OTHER_ROOT_MARKS) or start
    file = root / "pyproject.toml"
    tools = read_toml(file).get("tool") if file.is_file() else None
    where = f"{file}: tool.kernlane"
    settings = parse(
        Settings, tools.get("kernlane", {}) if isinstance(tools, dict) else {}, where, strict=True
    )
    table = load_table(settings.targets, settings.stacks, where)
    for index, known in enumerate(settings.known_failures):
        _check_scope(known.target, table.targets, f"{where}.known_failures[{index}].target")
        _check_scope(known.stack, table.stacks, f"{where}.known_failures[{index}].stack")
    settings = replace(settings, variants=checked_variants(settings.variants, table, f"{where}.variants"))
    for name, pool in settings.fleet.items():
        _check_scope(name, table.targets, f"{where}.fleet: the target")
        for variant in pool.variants:
            _check_scope(variant, {DEFAULT, *settings.variants}, f"{where}.fleet.{name}: the variant")
    return Project(root, settings, table)


def _nearest(start: Path, names: Collection[str]) -> Path | None:
    """Not beyond a repository's top: a submodule is no part of the project around it."""
    for folder in (start, *start.parents):
        if any((folder / name).exists() for name in names):
            return folder
        if (folder / ".git").exists():
            break
    return None


def _check_scope(name: str | None, valid: Collection[str], where: str) -> None:
    if name is not None and name.lower() not in valid:
        raise UsageError(f"{where} {name!r} is unknown; {suggest(name, valid)}")
