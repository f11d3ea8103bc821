"""Run recorded cases on a restored tree, with the recorded engine, image, seed and settings."""

import contextlib
import datetime
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernlane.build.copy import anchor_mount
from kernlane.build.project import built
from kernlane.config.request import Kind, Options, Request, Selection
from kernlane.config.settings import Project, load_project
from kernlane.config.world import Volume
from kernlane.contract.allotment import divide_machine, lane_width
from kernlane.engines.base import Engine
from kernlane.engines.choose import RUNTIMES, require_runtime
from kernlane.engines.containers.engine import ContainerEngine
from kernlane.engines.containers.image_inputs import read_recipe
from kernlane.engines.containers.images import Supply
from kernlane.engines.host import HostEngine, inherited_python_path
from kernlane.model.hardware import Machine
from kernlane.model.manifest import Manifest
from kernlane.model.plan import Case
from kernlane.model.results import BUILD, COLLECTION, Result, State, file_of, worst_by_id
from kernlane.preflight.gpu_locks import claim
from kernlane.preflight.hardware_checks import cards_of
from kernlane.preflight.nvml import read_machine
from kernlane.repro.record import Record
from kernlane.repro.tree import Tree
from kernlane.run.policy import Policy
from kernlane.run.probe import Testbed, set_up
from kernlane.util.errors import CannotRunError, UsageError


@dataclass(frozen=True)
class Rerun:
    request: Request
    testbed: Testbed
    cases: Sequence[Case]
    folder: Path
    build_failure: Result | None

    def results(self) -> dict[str, Result]:
        """With their logs as whole paths."""
        launcher, found = self.testbed.launcher, list[Result]()
        if self.build_failure:
            found = [self.build_failure]
        elif self.cases:
            (lane,) = divide_machine(self.testbed.machine, self.cases, shards=1, workers=1)
            # pytest's summary would repeat each traceback in the log.
            quiet = replace(launcher.selection, pytest_args=(*launcher.selection.pytest_args, "--no-summary"))
            in_order = replace(launcher, selection=quiet, job=replace(launcher.job, in_order=True))
            in_order.run(self.folder / "attempt", self.cases, replace(lane, shared_gib=0), 1, found.append)
        else:
            found = launcher.collect(self.folder)[1]
        if launcher.cancelled.is_set():
            raise CannotRunError("cancelled")
        # A known failure must show as the failure that it is.
        settings = replace(self.request.project.settings, known_failures=())
        policy = Policy(settings, self.request.target, datetime.date.today())
        return worst_by_id(policy.judge(replace(r, log=str(self.folder / r.log))) for r in found)

    def result_of(self, test: str) -> Result:
        results = self.results() if test != BUILD or self.build_failure else {}
        if test in results:
            return results[test]
        if faults := [r for r in results.values() if r.state.is_bad]:
            return replace(
                faults[0], id=test, state=State.MISSING, message=f"{faults[0].id}: {faults[0].message}"
            )
        # A build, a file or a process reports only its faults.
        return Result(test, State.MISSING if any(case.id == test for case in self.cases) else State.PASSED)


@contextlib.contextmanager
def rerun(
    record: Record,
    cases: Sequence[Case],
    tree: Tree,
    engine: Engine,
    cancelled: threading.Event,
    store: Path | None = None,
) -> Iterator[Rerun]:
    """Build first, in `store` if the build is not to be shared."""
    request, machine = _request(record, cases, tree), _machine(record.manifest)
    tree.logs.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=tree.logs))
    with (
        built(request, engine, machine.gpus, folder, cancelled, checkout=tree.checkout, store=store) as build,
        claim(machine.gpus, lane_width(cases), lane_width(cases), cancelled) as gpus,
    ):
        testbed = set_up(build.request, build.engine, replace(machine, gpus=gpus), folder, cancelled)
        yield Rerun(build.request, testbed, cases, folder, build.failure)


def recorded_engine(manifest: Manifest, tree: Tree, name: str, cancelled: threading.Event) -> Engine:
    """The recorded image, from here or its registry, and failing both, a build from the restored source."""
    if name == "host" or (name == "auto" and manifest.image is None):
        return HostEngine(tuple(map(tree.place_of, inherited_python_path())))
    if name == "auto" and manifest.engine in RUNTIMES and RUNTIMES[manifest.engine].storage().ok:
        name = manifest.engine
    project, image = load_project(tree.root), manifest.image
    supply = Supply(require_runtime(name), image.registry if image else project.settings.registry, cancelled)
    if image and (found := supply.fetch(image.name)):
        image = replace(image, id=found)
    else:
        project = project.with_variant(manifest.variant)
        image = supply.provide(read_recipe(project, manifest.target.stack, image.base if image else None))
    return ContainerEngine(supply.runtime, image, manifest.target.device_flags)


def _request(record: Record, cases: Sequence[Case], tree: Tree) -> Request:
    manifest, project = record.manifest, _project(record.manifest, tree)
    selection = _narrowed(manifest.selection, [case.id for case in cases] or [record.result.id])
    arguments = tuple(tree.redirect(argument, manifest.root) for argument in selection.pytest_args)
    for name in (*selection.paths, *selection.scripts):
        if not (tree.root / file_of(name)).exists():
            raise UsageError(
                f"the restored source has no {file_of(name)}; go to the project that the run tested"
            )
    options = Options(
        manifest.target.name,
        compile_only=manifest.kind is Kind.COMPILE,
        scripts=selection.scripts if cases else (),
        env=tuple(manifest.env.items()),
        timeout=manifest.timeout,
        sanitize=manifest.sanitize,
    )
    return Request(options, project, manifest.target, replace(selection, pytest_args=arguments))


def _project(run: Manifest, tree: Tree) -> Project:
    """A commit from before the project had a build command gets the run's."""
    project = load_project(tree.root)
    if run.variant in project.settings.variants:
        project = project.with_variant(run.variant)
    mounts = tuple(
        mount if (tree.root / Volume.parse(mount).source).exists() else anchor_mount(mount, tree.checkout)
        for mount in project.settings.mounts
    )
    settings = replace(project.settings, build=project.settings.build or run.build, mounts=mounts)
    return replace(project, settings=settings)


def _narrowed(selection: Selection, tests: Sequence[str]) -> Selection:
    """To the files of these tests, since an older commit may lack the others."""
    if BUILD in tests:
        return replace(selection, paths=(), scripts=())
    if COLLECTION in tests:
        return selection
    paths = dict.fromkeys(file_of(test) for test in tests if test not in selection.scripts)
    return replace(selection, paths=tuple(paths), scripts=tuple(t for t in tests if t in selection.scripts))


def _machine(manifest: Manifest) -> Machine:
    """With the target's cards, or else with any, since a failure often shows on another card too."""
    machine = read_machine(with_gpus=manifest.kind is Kind.GPU)
    if manifest.kind is not Kind.GPU:
        return machine
    if not (cards := cards_of(manifest.target, machine) or machine.gpus):
        raise CannotRunError(f"the test ran on {manifest.target.name}, and there is no GPU here; go to one")
    return replace(machine, gpus=cards)
