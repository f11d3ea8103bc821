"""What the user asked of a run, checked and completed from the project's settings."""

import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from kernlane.config.columns import BOUNDS, bench_column, can_sanitize
from kernlane.config.settings import Project, load_project
from kernlane.config.targets import Target
from kernlane.config.variants import Variant
from kernlane.config.world import World
from kernlane.util.errors import UsageError
from kernlane.util.stamped_files import check_out_folder, resolved

RESULTS = Path("results")  # Where output goes without `--out`.
# With these, pytest runs no test, or waits for a person.
_NOT_FOR_A_RUN = {"-h", "--help", "-V", "--version", "--markers", "--pdb", "--trace"}


class Kind(StrEnum):
    GPU = "gpu"
    CPU = "cpu"
    COMPILE = "compile"


@dataclass(frozen=True)
class Selection:
    """The arguments that decide which tests run, and on which inputs. Paths are from the project's root."""

    paths: tuple[str, ...]
    scripts: tuple[str, ...]
    pytest_args: tuple[str, ...]
    stage: str | None
    seed: int


@dataclass(frozen=True)
class Options:
    """The command line's arguments."""

    target: str
    compile_only: bool = False
    bench: bool = False
    no_peers: bool = False
    paths: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()
    pytest_args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()  # Names and values, which win over the settings'.
    engine: str = "auto"
    variant: str | None = None
    stack: str | None = None
    base_image: str | None = None
    stage: str | None = None
    shards: int | None = None
    shard: int | None = None
    workers: int | None = None
    timeout: float | None = None
    seed: int = 0
    retries: int | None = 0  # None takes the setting, which is for `kernlane run` alone.
    resume: bool = False
    sanitize: str | None = None
    durations: Path | None = None
    changed_since: Path | None = None
    out: Path | None = None


@dataclass(frozen=True)
class Request:
    options: Options
    project: Project
    target: Target
    selection: Selection

    @property
    def kind(self) -> Kind:
        return Kind.COMPILE if self.options.compile_only else Kind.GPU if self.target.has_card else Kind.CPU

    @property
    def column(self) -> str:
        name = self.project.column(
            self.target.name, self.target.stack, self.options.sanitize, compile_only=self.options.compile_only
        )
        return bench_column(name) if self.options.bench else name

    @property
    def needs_image(self) -> bool:
        """Whether it names software that only an image brings."""
        return bool(self.options.stack or self.options.base_image or self.project.variant.requirements)

    @property
    def out(self) -> Path:
        return resolved(self.options.out or RESULTS / self.column)

    @property
    def shards(self) -> int | None:
        is_whole = self.kind is Kind.COMPILE or self.options.bench
        return 1 if is_whole else self.options.shards or self.project.settings.shards

    @property
    def timeout(self) -> float:
        return self.options.timeout or self.project.settings.timeout

    @property
    def world(self) -> World:
        return self.project.settings.world(dict(self.options.env))


def make_request(options: Options, local: Target | None = None) -> Request:
    """`local` is a target that was made for this machine, and which the project's table may lack."""
    project = _project_of([*options.paths, *options.scripts]).with_variant(options.variant)
    if local:
        targets = project.table.targets | {local.name: local}
        project = replace(project, table=replace(project.table, targets=targets))
    options = _with_defaults_of(project.variant, options)
    # The settings' arguments for pytest come first, so that the command line's win.
    options = replace(options, pytest_args=(*project.settings.pytest_args, *options.pytest_args))
    if options.retries is None:
        options = replace(options, retries=project.settings.retries)
    target = _target(options, project)
    if target.gfx and not (target.has_card or options.compile_only):
        raise UsageError(
            f"{target.name} can only be compiled for; to run on it, give it a stack and device_flags"
        )
    if options.compile_only and not target.can_compile:
        raise UsageError(f"compile needs a GPU target, and {target.name} is none; see `kernlane targets`")
    if options.compile_only and options.sanitize:
        raise UsageError(f"compile runs no kernel, so it has no use for {options.variant}'s sanitizer")
    if not can_sanitize(target, options.sanitize):
        raise UsageError(
            f"{BOUNDS} needs Triton's interpreter; run cpu, or on {target.name} use memcheck"
            if options.sanitize == BOUNDS
            else f"{options.sanitize} needs a GPU target, and {target.name} is none; there, use {BOUNDS}"
        )
    if options.bench and options.sanitize:
        raise UsageError(f"bench cannot time anything under {options.variant}'s sanitizer")
    paths, scripts = _suite(options, project)
    selection = Selection(paths, scripts, options.pytest_args, options.stage, options.seed)
    request = Request(options, project, target, selection)
    if options.shard and request.shards is None:
        raise UsageError("--shard needs to know how many shards there are; add --shards N")
    if options.shard and request.shards and options.shard > request.shards:
        raise UsageError(f"there is no shard {options.shard} of {request.shards}; --shard counts from 1")
    if unfit := _NOT_FOR_A_RUN.intersection(options.pytest_args):
        raise UsageError(f"pytest's {min(unfit)} cannot be part of a run; call pytest itself for that")
    try:
        project.settings.world(dict(options.env))
    except ValueError as error:
        raise UsageError(f"--env: {error}") from None
    check_out_folder(request.out)
    return request


def machine_request(options: Options) -> Request:
    """For a command that needs the target, and no tests."""
    project = load_project(Path.cwd()).with_variant(options.variant)
    options = _with_defaults_of(project.variant, options)
    return Request(options, project, _target(options, project), Selection((), (), (), None, 0))


def _with_defaults_of(variant: Variant, options: Options) -> Options:
    return replace(
        options,
        stack=options.stack or variant.stack,
        sanitize=options.sanitize or variant.sanitize,
        stage=options.stage or variant.stage,
    )


def _target(options: Options, project: Project) -> Target:
    target = project.table.find(options.target)
    if options.base_image and options.engine == "host":
        raise UsageError("--base-image is for a container; leave it out, or choose another --engine")
    if options.stack is None:
        return target
    project.table.stack(options.stack.lower())
    return replace(target, stack=options.stack.lower())


def _project_of(names: list[str]) -> Project:
    """The project around the working directory, unless the tests that were named lie in another."""
    files = [resolved(Path(name.partition("::")[0])) for name in names]
    for name, file in zip(names, files, strict=True):
        if not file.exists():
            raise UsageError(f"{name} does not exist; check the path, and put pytest's arguments after --")
    project = load_project(Path.cwd())
    outside = [file for file in files if not file.is_relative_to(project.root)]
    if not outside:
        return project
    if len(outside) < len(files):
        raise UsageError(f"{outside[0]} is outside the project in {project.root}; run it separately")
    return load_project(Path(os.path.commonpath([file if file.is_dir() else file.parent for file in files])))


def _suite(options: Options, project: Project) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The paths for pytest, and the scripts. Naming either one replaces both defaults."""
    settings, root = project.settings, project.root
    if options.compile_only:
        if not settings.compile:
            raise UsageError(
                'there is nothing to compile; list the cases as compile = ["FILE"] in [tool.kernlane]'
            )
        return _expand(settings.compile, root, "compile"), ()
    if options.bench and not options.paths:
        if not settings.bench:
            raise UsageError(
                'there is nothing to time; name a path, or set bench = ["PATH"] in [tool.kernlane]'
            )
        return _expand(settings.bench, root, "bench"), ()
    if options.paths or options.scripts:
        paths, scripts = _from_root(options.paths, root), _from_root(options.scripts, root)
    else:
        paths, scripts = _expand(settings.paths, root, "paths"), _expand(settings.scripts, root, "scripts")
    for script in scripts:
        if not (root / script).is_file():
            raise UsageError(f"the script {script} is not a file; name the file to run")
    return paths, scripts


def _from_root(names: Iterable[str], root: Path) -> tuple[str, ...]:
    parts = (name.partition("::") for name in names)
    relative = [f"{Path(file).resolve().relative_to(root)}{colons}{test}" for file, colons, test in parts]
    return tuple(dict.fromkeys(relative))


def _expand(patterns: Iterable[str], root: Path, setting: str) -> tuple[str, ...]:
    names = []
    for pattern in patterns:
        if "\0" in pattern or not Path(os.path.normpath(root / pattern)).is_relative_to(root):
            # pytest gives files outside its root no ids of their own.
            raise UsageError(f"tool.kernlane.{setting}: {pattern!r} is no path in {root}; fix or remove it")
        # Dropping a pattern that matches nothing would drop its tests from a green run.
        if not (matches := sorted(glob.glob(pattern, root_dir=root, recursive=True))):  # noqa: PTH207
            raise UsageError(
                f"tool.kernlane.{setting}: {pattern!r} matches nothing in {root}; fix or remove it"
            )
        names += [os.path.relpath(root / match, root) for match in matches]
    return tuple(dict.fromkeys(names))
