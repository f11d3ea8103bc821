"""Build the project, or find its build, and have the tests run in that."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.build.copy import Copy, anchor_mount
from kernlane.build.failure import failure
from kernlane.build.files import SourceFiles, source_files, warn_of_empty_submodules, warn_of_stale_libraries
from kernlane.build.inputs import build_key, editable_installs, variables
from kernlane.build.overlay import SEARCH_PATH, VENV
from kernlane.build.store import Slot, discard_old_builds
from kernlane.config.request import Request
from kernlane.contract.layout import BUILD_LOG, remove_ours
from kernlane.engines.base import Command, Engine, Process
from kernlane.engines.containers.runtime import cache_folder
from kernlane.engines.host import HostEngine
from kernlane.engines.masked import masking_logs
from kernlane.model.hardware import Gpu
from kernlane.model.manifest import Image
from kernlane.model.results import Result
from kernlane.util.errors import CannotRunError
from kernlane.util.git import find_top
from kernlane.util.stamped_files import start_log
from kernlane.util.text import describe_exit, say

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Built:
    """What to run the tests with. Unless something was built, these two are the ones that were given."""

    request: Request
    engine: Engine
    failure: Result | None = None  # Its log is in the folder that was given.


@contextlib.contextmanager
def built(
    request: Request,
    engine: Engine,
    gpus: tuple[Gpu, ...],
    folder: Path,
    cancelled: threading.Event,
    *,
    checkout: Path | None = None,
    store: Path | None = None,
) -> Iterator[Built]:
    """The build lasts as long as this context. `checkout` is the user's, if the project is a copy of it."""
    root, log = request.project.root, folder / BUILD_LOG
    remove_ours(log)
    if not (command := request.project.settings.build):
        warn_of_stale_libraries(root)
        yield Built(request, engine)
        return
    store = store or cache_folder() / "builds"
    source = source_files(find_top(root), store)
    hidden = sorted({name for name, origin in editable_installs() if origin == (checkout or root)})
    digest = source.digest()
    slot = Slot(store / build_key(request, engine, source.top, digest, hidden))
    top = slot.work / "source"
    copy = Copy(root, top / root.relative_to(source.top), top)

    def build() -> int | None:
        discard_old_builds(store)
        say(f"building with `{command}`; its output goes to {log}")
        warn_of_empty_submodules(source.top)
        _copy(source, digest, copy)
        start_log(log)
        step = _command(_moved(request, copy), slot.work, [command, *hidden], log, gpus)
        code = _wait_for(step, _pointed_at(engine, copy), request.project.settings.build_timeout, cancelled)
        shutil.copyfile(log, slot.log)
        return code

    with slot.filled(build, cancelled) as outcome:
        if not log.exists():
            say(f"this source was built before, in {copy.root}" if outcome.code == 0 else "its build failed")
            start_log(log)
            shutil.copyfile(slot.log, log)
        if outcome.code == 0:
            yield Built(_moved(request, copy), _in_build(_pointed_at(engine, copy), slot.work, request))
            return
    yield Built(
        request, engine, failure(outcome.code, log, copy.root, request.project.settings.build_timeout)
    )


def _copy(source: SourceFiles, digest: str, copy: Copy) -> None:
    if source.copy_to(copy.top).digest() != digest:  # The build would be kept under the wrong name.
        raise CannotRunError("the source changed while it was copied for the build; run again")
    copy.root.mkdir(parents=True, exist_ok=True)


def _command(request: Request, work: Path, words: list[str], log: Path, gpus: tuple[Gpu, ...]) -> Command:
    ccache = cache_folder() / "ccache"
    ccache.mkdir(parents=True, exist_ok=True)
    return Command(
        ("-P", "-m", "kernlane.build.overlay", str(work), str(ccache), *words),
        request.project.root,
        log,
        log.parent,
        variables(request),
        gpus,
        world=request.world,
        also_write=(work, ccache),
    )


def _wait_for(command: Command, engine: Engine, limit: float, cancelled: threading.Event) -> int | None:
    """The exit code, or nothing if the command hung."""
    deadline = time.monotonic() + limit
    with masking_logs(command) as masked:
        process = engine.start(masked)
        try:
            while (code := process.poll()) is None and time.monotonic() < deadline:
                if cancelled.wait(_POLL_SECONDS):
                    break
        finally:
            process.stop()
    if cancelled.is_set():
        raise CannotRunError("the run was cancelled during the build")
    if code is not None and code < 0:
        raise CannotRunError(f"the build was stopped from outside: its supervisor {describe_exit(code)}")
    return code


def _moved(request: Request, copy: Copy) -> Request:
    """The same request, of the project in the copy."""
    project, selection = request.project, request.selection
    mounts = tuple(anchor_mount(mount, copy.checkout) for mount in project.settings.mounts)
    return replace(
        request,
        project=replace(project, root=copy.root, settings=replace(project.settings, mounts=mounts)),
        selection=replace(selection, pytest_args=tuple(map(copy.redirect, selection.pytest_args))),
    )


def _pointed_at(engine: Engine, copy: Copy) -> Engine:
    if isinstance(engine, HostEngine):
        return replace(engine, python_path=tuple(map(copy.place_of, engine.python_path)))
    return engine


def _in_build(engine: Engine, work: Path, request: Request) -> Engine:
    """A container finds the build's Python on its PATH. The host's PATH may have changed since the build."""
    if not isinstance(engine, HostEngine):
        return _EngineInBuild(engine, work, (work / SEARCH_PATH).read_text(encoding="utf-8"))
    scripts = work / VENV / "bin"
    folders = [scripts, Path(sys.executable).parent, *os.get_exec_path({**os.environ, **request.world.env})]
    return _EngineInBuild(replace(engine, python=str(scripts / "python")), work, ":".join(map(str, folders)))


@dataclass(frozen=True)
class _EngineInBuild:
    """An engine whose commands run in a build's virtual environment."""

    engine: Engine
    work: Path
    search_path: str

    @property
    def name(self) -> str:
        return self.engine.name

    @property
    def image(self) -> Image | None:
        return self.engine.image

    def start(self, command: Command) -> Process:
        return self.engine.start(self._inside(command))

    def shell(self, command: Command) -> int:
        return self.engine.shell(self._inside(command))

    def _inside(self, command: Command) -> Command:
        env = {**command.env, "PATH": self.search_path, "VIRTUAL_ENV": str(self.work / VENV)}
        return replace(command, env=env, also_read=(*command.also_read, self.work))
