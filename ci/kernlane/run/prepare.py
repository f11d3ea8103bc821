"""Everything before the first test: preflight, build, probe, collection, plan and manifests."""

import contextlib
import datetime
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernlane.build.project import built
from kernlane.config.request import Request
from kernlane.contract import layout
from kernlane.contract.allotment import lane_width
from kernlane.engines.choose import open_engine
from kernlane.evidence.runfolder import RunFolder, ShardFolder
from kernlane.model.affected import Affected
from kernlane.model.hardware import Machine
from kernlane.model.manifest import Manifest
from kernlane.model.matrix import read_measurements
from kernlane.model.plan import Case, Measurement, Plan, balance, with_measurements
from kernlane.model.results import BUILD, Result
from kernlane.preflight import preflight
from kernlane.preflight.gpu_locks import claim_for_setup
from kernlane.run.launcher import Launcher
from kernlane.run.policy import Policy
from kernlane.run.probe import Testbed, set_up
from kernlane.selection.tracking import Tracking
from kernlane.source.snapshot import Source, listed, read_source
from kernlane.util.errors import UsageError, suggest
from kernlane.util.stamped_files import DamagedFileError, is_ours
from kernlane.util.text import say
from kernlane.util.typed_data import plain


@dataclass(frozen=True)
class Prepared:
    launcher: Launcher
    machine: Machine
    plan: Plan
    shards: dict[ShardFolder, Manifest]


def find_measurements(request: Request) -> dict[str, Measurement]:
    """Costs from `--durations`, or else from the last report in `--out`.

    A run of one shard ignores the latter: its machine's history would give it another plan than the others'.
    """
    given, last = request.options.durations, request.out / layout.MATRIX_JSON
    if not given and (request.options.shard or not is_ours(last)):
        return {}
    try:
        return read_measurements(given or last, request.column)
    except DamagedFileError as error:
        if given:
            raise UsageError(f"{error}; give --durations the matrix.json of an earlier run") from None
        return {}


def prepare(
    request: Request,
    folder: RunFolder,
    policy: Policy,
    measured: dict[str, Measurement],
    tracking: Tracking | None,
    cancelled: threading.Event,
    held: contextlib.ExitStack,
) -> Prepared:
    """The project's build stays in place until `held` is closed."""
    site = preflight(request)
    source = read_source(request.project.root)
    engine = open_engine(request, site.runtime, cancelled)
    build = held.enter_context(built(request, engine, site.machine.gpus, folder.setup, cancelled))
    with claim_for_setup(site.machine.gpus, cancelled):
        # After a failed build too: if the probe fails as well, the machine is at fault and not the source.
        testbed = set_up(build.request, build.engine, site.machine, folder.setup, cancelled)
        if (
            request.options.resume
            and (earlier := folder.existing_shards())
            and not _was_never_built(earlier[0])
        ):
            if build.failure:
                raise UsageError(
                    f"cannot resume: {build.failure.message}; see {folder.setup / build.failure.log}"
                )
            plan, shards = _resumed(request, earlier, source, testbed)
        elif build.failure:
            plan, shards = Plan(balance((), request.shards or 1), (_located(build.failure, folder),)), {}
            folder.clear_old_results(len(plan.shards))
        else:
            cases, settled = _collect(request, testbed.launcher, folder, policy)
            conditions, tests = _manifest(request, testbed, source, Plan(()), 1), [case.id for case in cases]
            affected = tracking.choose(tests, conditions, testbed.launcher.root) if tracking else None
            plan, shards = _plan(request, testbed.launcher, with_measurements(cases, measured), affected), {}
            plan = replace(plan, settled=settled)
            folder.clear_old_results(len(plan.shards))
    for number in [folder.only] if folder.only else range(1, len(plan.shards) + 1):
        if (shard := folder.shard(number, len(plan.shards))) not in shards:
            shards[shard] = _manifest(request, testbed, source, plan, number)
            shard.create(shards[shard], plan)
            if build.failure and number > 1:  # Shard 1 may be on a machine where the build works.
                shard.journal().append(plain(_located(build.failure, folder)))
    _say_what_is_stored(source)
    # A class that killed pytest as it was collected would do so again, and take its file's other tests along.
    job = replace(testbed.launcher.job, excluded=tuple(r.id for r in plan.settled if "::" in r.id))
    return Prepared(replace(testbed.launcher, job=job, traced=bool(tracking)), testbed.machine, plan, shards)


def _was_never_built(shard: ShardFolder) -> bool:
    """Such a run has nothing to continue."""
    with contextlib.suppress(DamagedFileError):
        return any(result.id == BUILD for result in shard.read_manifest()[1].settled)
    return False


def _located(result: Result, folder: RunFolder) -> Result:
    """With the way from a shard's folder to its log, which is in the setup folder."""
    return replace(result, log=f"../{folder.setup.name}/{result.log}")


def _say_what_is_stored(source: Source) -> None:
    """Telling secrets apart is guesswork, so the user must see what a run folder gives away."""
    if source.new_files:
        say(f"new files stored in the manifest: {listed([file.path for file in source.new_files])}")
    if source.unrecorded:
        say(f"new or changed, and left out of the manifest: {listed(source.unrecorded)}")


def _manifest(request: Request, testbed: Testbed, source: Source, plan: Plan, shard: int) -> Manifest:
    return Manifest(
        run=uuid.uuid4().hex,
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        column=request.column,
        kind=request.kind,
        target=request.target,
        engine=testbed.launcher.engine.name,
        machine=testbed.machine,
        versions=testbed.versions,
        source=source,
        selection=request.selection,
        timeout=request.timeout,
        sanitize=request.options.sanitize,
        plan_digest=plan.digest(),
        shard=shard,
        image=testbed.launcher.engine.image,
        unpinned=testbed.unpinned,
        variant=request.project.variant_name,
        packages=testbed.packages,
        root=str(request.project.root),
        env=dict(request.world.env),
        passed_env=request.world.passed,
        build=request.project.settings.build,
    )


def _collect(
    request: Request, launcher: Launcher, folder: RunFolder, policy: Policy
) -> tuple[tuple[Case, ...], tuple[Result, ...]]:
    """The cases, and the files whose fate is settled already."""
    collected, settled = launcher.collect(folder.setup)
    stage = request.selection.stage
    if stage and collected.stages and stage not in collected.stages:
        raise UsageError(f"no file is registered for the stage {stage!r}; {suggest(stage, collected.stages)}")
    return collected.cases, tuple(policy.judge(_located(result, folder)) for result in settled)


def _plan(request: Request, launcher: Launcher, cases: Sequence[Case], affected: Affected | None) -> Plan:
    count = request.shards or max(1, len(launcher.job.gpus) // lane_width(cases))
    left_out = set(affected.unaffected if affected else ())
    return Plan(balance([case for case in cases if case.id not in left_out], count), affected=affected)


def _resumed(
    request: Request, earlier: Sequence[ShardFolder], source: Source, testbed: Testbed
) -> tuple[Plan, dict[ShardFolder, Manifest]]:
    try:
        stored = {shard: shard.read_manifest() for shard in earlier}
        for shard, (manifest, _) in stored.items():
            shard.read_journal(manifest.run)
    except DamagedFileError as error:
        raise UsageError(f"cannot resume: {error}; run again without --resume") from None
    _, plan = stored[earlier[0]]
    for manifest, own_plan in stored.values():
        unchanged = {
            "target": manifest.column == request.column,
            "source": manifest.source.same_as(source),
            "selection of tests, or seed": manifest.selection == request.selection,
            "env": manifest.env == request.world.env,
            "set of package versions": manifest.versions == testbed.versions
            and manifest.packages in ({}, testbed.packages),
            "image": manifest.image == testbed.launcher.engine.image,
            "plan": own_plan.digest() == plan.digest() and request.options.shards in (None, len(plan.shards)),
        }
        if changed := next((what for what, same in unchanged.items() if not same), None):
            raise UsageError(
                f"the run in {request.out} had another {changed}; match it, or leave out --resume"
            )
    return plan, {shard: manifest for shard, (manifest, _) in stored.items()}
