"""The revision that `--against` names, restored and built beside the checkout."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.build.copy import anchor_mount
from kernlane.build.project import built
from kernlane.config.request import Request
from kernlane.config.settings import load_project
from kernlane.engines.base import Engine
from kernlane.engines.choose import RUNTIMES, open_engine
from kernlane.engines.host import HostEngine, inherited_python_path
from kernlane.model.plan import Case
from kernlane.model.results import Result, file_of
from kernlane.preflight.gpu_locks import claim_for_setup
from kernlane.repro.tree import Tree, restored
from kernlane.run.launcher import Launcher
from kernlane.source.snapshot import Source
from kernlane.util.errors import CannotRunError, UsageError
from kernlane.util.git import find_commit, is_shallow
from kernlane.util.text import first_line


@dataclass(frozen=True)
class Base:
    launcher: Launcher
    cases: tuple[Case, ...] = ()
    faults: tuple[Result, ...] = ()  # Of its files that cannot be imported.


def commit_of(root: Path, revision: str, otherwise: str = "") -> str:
    if commit := find_commit(root, revision):
        return commit
    fix = "this clone is shallow, so fetch more of it" if is_shallow(root) else "check its name, or fetch it"
    raise UsageError(f"--against: {revision!r} is no commit in {root}{otherwise}; {fix}")


@contextlib.contextmanager
def base_revision(request: Request, head: Launcher, commit: str, folder: Path) -> Iterator[Base]:
    """It has its own settings, image and build, and gets those of the request's paths that it has."""
    with restored(request.project.root, Source("", commit)) as tree:
        request = _request_of(request, tree)
        if not request.selection.paths:
            yield Base(head)
            return
        folder.mkdir(parents=True, exist_ok=True)
        engine, gpus, cancelled = _engine(request, head, tree), head.job.gpus, head.cancelled
        with built(request, engine, gpus, folder, cancelled, checkout=tree.checkout) as build:
            if build.failure:
                raise CannotRunError(f"{first_line(build.failure.message)}; see {folder / build.failure.log}")
            launcher = replace(
                head,
                engine=build.engine,
                root=build.request.project.root,
                selection=build.request.selection,
                world=build.request.world,
                job=replace(head.job, checkout=str(tree.checkout)),
            )
            with claim_for_setup(gpus, cancelled):
                collected, settled = launcher.collect(folder)
            yield Base(launcher, collected.cases, tuple(r for r in settled if r.state.is_bad))


def _request_of(request: Request, tree: Tree) -> Request:
    project, selection = load_project(tree.root), request.selection
    if request.project.variant_name in project.settings.variants:
        project = project.with_variant(request.project.variant_name)
    # A mounted folder is the machine's, and is rarely in git.
    mounts = tuple(anchor_mount(mount, tree.checkout) for mount in project.settings.mounts)
    files = dict.fromkeys(map(file_of, selection.paths))  # pytest would stop at a test's id that is new.
    return replace(
        request,
        project=replace(project, settings=replace(project.settings, mounts=mounts)),
        selection=replace(
            selection,
            paths=tuple(file for file in files if (tree.root / file).exists()),
            pytest_args=tuple(map(tree.redirect, selection.pytest_args)),
        ),
    )


def _engine(request: Request, head: Launcher, tree: Tree) -> Engine:
    if head.engine.image:
        return open_engine(request, RUNTIMES[head.engine.name], head.cancelled)
    # An editable install puts the checkout on the path too.
    installed = [path for path in map(Path, filter(None, sys.path)) if tree.place_of(path) != path]
    return HostEngine(tuple(dict.fromkeys(map(tree.place_of, [*inherited_python_path(), *installed]))))
