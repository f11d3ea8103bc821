"""The `kernlane` command."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernlane.adopt import adopt
from kernlane.cli.arguments import options_of, parse_arguments, parse_run, salvage_arguments
from kernlane.config.columns import bench_column, column_name
from kernlane.config.request import RESULTS, machine_request, make_request
from kernlane.config.settings import load_project
from kernlane.config.targets import Stack, Target
from kernlane.contract import layout
from kernlane.engines.choose import require_runtime
from kernlane.engines.containers.image_inputs import read_recipe
from kernlane.engines.containers.images import Supply
from kernlane.engines.containers.relock import write_locks
from kernlane.history import write_durations
from kernlane.measure.bench import bench
from kernlane.measure.machine_code import find_baseline
from kernlane.model.hardware import dotted
from kernlane.model.matrix import Matrix, Verdict
from kernlane.mutation.campaign import mutate
from kernlane.mutation.scope import Scope
from kernlane.mutation.terminal import print_findings
from kernlane.preflight import diagnose, local_target
from kernlane.preflight.hardware_checks import Level
from kernlane.report.merge import merge
from kernlane.report.summary import Cell, Table, summarise
from kernlane.report.terminal import print_summary, print_table
from kernlane.repro.bisect import bisect
from kernlane.repro.record import find_record
from kernlane.repro.repro import open_shell, repro
from kernlane.run.run import cancel_on_signals, hide_older_report, hide_older_run, run
from kernlane.schedulers.fleet import postings
from kernlane.schedulers.github.jobs import EVERYTHING, list_jobs, outputs
from kernlane.schedulers.github.publish import publish
from kernlane.schedulers.github.runner import guarded_log, set_outputs
from kernlane.schedulers.github.secrets import receive_secrets
from kernlane.schedulers.slurm import Submission
from kernlane.selection.shelf import freeze_records
from kernlane.util.errors import CannotRunError, KernlaneError, UsageError
from kernlane.util.garbage import rarely_collected
from kernlane.util.stamped_files import check_out_folder
from kernlane.util.stdout import make_stdout_forgiving
from kernlane.util.text import one_line, say

_COMPILE_REPORT = RESULTS / "compile"  # Of several targets together.


def main(words: Sequence[str] | None = None) -> int:
    make_stdout_forgiving()
    with guarded_log(), rarely_collected():
        return _dispatch(sys.argv[1:] if words is None else words)


def _dispatch(words: Sequence[str]) -> int:
    commands = {
        "init": _init,
        "targets": _targets,
        "doctor": _doctor,
        "lock": _lock,
        "build": _build,
        "run": _run,
        "compile": _compile,
        "bench": _bench,
        "mutate": _mutate,
        "matrix": _matrix,
        "fleet": _fleet,
        "slurm": _slurm,
        "repro": _repro,
        "bisect": _bisect,
    }
    try:
        arguments = parse_arguments(words)
        receive_secrets()
        return commands[vars(arguments).pop("command")](arguments)
    except KernlaneError as error:
        if isinstance(error, UsageError):
            _hide_older_results(words, str(error))
        return _complain(error)
    except OSError as error:
        place = "--out" if "--out" in words else "the folder"
        problem = f"{error}; check that {place} can be written and has room"
        _hide_older_results(words, problem)
        return _complain(CannotRunError(problem))
    except KeyboardInterrupt:
        return _complain(CannotRunError("cancelled"))


def _hide_older_results(words: Sequence[str], problem: str) -> None:
    """A command that cannot start must not leave an older green where its own results are looked for."""
    with contextlib.suppress(UsageError, OSError):
        _hide_results_of(salvage_arguments(words), problem)


def _hide_results_of(arguments: Namespace, problem: str) -> None:
    out = arguments.out
    match [name.lower() for name in _split(arguments.names)]:
        case ["run", target, *_] if not arguments.resume:
            runs = reports = [out or RESULTS / _salvaged_column(target, arguments)]
        case ["compile", *targets]:
            columns = [_salvaged_column(target, arguments, compile_only=True) for target in targets]
            runs = [(out or RESULTS) / column for column in columns]
            reports = [*runs, out or _COMPILE_REPORT]
        case ["bench", *words] if out or words:
            runs = reports = [out or RESULTS / bench_column(_salvaged_column(words[0], arguments))]
        case ["matrix" | "slurm", *_]:
            runs, reports = [], [out or RESULTS]
        case _:
            return
    for folder in runs:
        hide_older_run(folder, arguments.shard, problem)
    for folder in reports:
        hide_older_report(folder, problem)


def _salvaged_column(target: str, arguments: Namespace, *, compile_only: bool = False) -> str:
    """The settings may be the very thing that was refused."""
    stack, variant = (name and name.lower() for name in (arguments.stack, arguments.variant))
    with contextlib.suppress(UsageError):
        project = load_project(Path.cwd()).with_variant(variant)
        return project.column(target, stack, arguments.sanitize, compile_only=compile_only)
    return column_name(target, stack, arguments.sanitize, variant=variant, compile_only=compile_only)


def _complain(error: KernlaneError) -> int:
    say(str(error))
    return error.exit_code


def _init(arguments: Namespace) -> int:
    try:
        for line in adopt(load_project(Path.cwd()), _split(arguments.targets), arguments.origin):
            print(one_line(line))
    except OSError as error:
        raise UsageError(f"{error}; fix that, and run `kernlane init` again") from None
    return 0


def _targets(_: Namespace) -> int:
    table = load_project(Path.cwd()).table
    rows = [_target_row(target, table.stacks[target.stack]) for target in table.targets.values()]
    header = ["target", "GPU", "capability", "shared bytes", "host", "stack", "torch", "triton", "driver"]
    print_table(Table(header, [rows]))
    return 0


def _target_row(target: Target, stack: Stack) -> list[Cell]:
    generation = dotted(target.capability) if target.gpu else target.gfx
    card = [
        target.gpu or (target.gfx and "AMD"),
        generation,
        f"{target.shared_bytes:,}" if generation else None,
    ]
    software = [target.stack, stack.torch, stack.triton, stack.min_driver and f"{stack.min_driver}+"]
    return [Cell(text or "-") for text in (target.name, *card, target.architecture or "any", *software)]


def _doctor(arguments: Namespace) -> int:
    findings = diagnose(machine_request(options_of(arguments)))
    for finding in findings:
        print(f"{finding.level:<9}{finding.check:<13}{one_line(finding.text)}")
    return Verdict.INCOMPLETE.exit_code if any(finding.level is Level.PROBLEM for finding in findings) else 0


def _lock(arguments: Namespace) -> int:
    project, names = load_project(Path.cwd()), _split(arguments.stacks)
    try:
        for path in write_locks(
            project, names, upgrade=arguments.upgrade, ask_digest=not arguments.no_digest
        ):
            print(one_line(f"wrote {path}"))
    except OSError as error:
        raise UsageError(f"{error}; fix that, and run `kernlane lock` again") from None
    return 0


def _build(arguments: Namespace) -> int:
    if arguments.engine == "host":
        raise UsageError("the host engine has no image; choose another --engine")
    request = machine_request(options_of(arguments))
    registry = request.project.settings.registry
    if arguments.push and not registry:
        raise UsageError('--push needs a registry; set registry = "HOST/PATH" in [tool.kernlane]')
    recipe = read_recipe(request.project, request.target.stack, arguments.base_image)
    with cancel_on_signals() as cancelled:
        supply = Supply(require_runtime(arguments.engine), registry, cancelled)
        supply.provide(recipe)
        if arguments.push and registry:
            supply.push(recipe.name, registry)
    print(recipe.name)
    return 0


def _run(arguments: Namespace) -> int:
    request = make_request(options_of(arguments))
    with cancel_on_signals() as cancelled:
        return _conclude(run(request, cancelled), request.out)


def _compile(arguments: Namespace) -> int:
    names = dict.fromkeys(name.lower() for name in _split(arguments.targets))
    parent = arguments.out or RESULTS
    requests = [
        make_request(options_of(arguments, target=name, compile_only=True, out=None)) for name in names
    ]
    requests = [replace(r, options=replace(r.options, out=parent / r.column)) for r in requests]
    if not requests:
        raise UsageError("no target was named; see `kernlane targets`")
    baselines = [None if arguments.against is None else find_baseline(r, arguments.against) for r in requests]
    with cancel_on_signals() as cancelled:
        for request, baseline in zip(requests, baselines, strict=True):
            run(request, cancelled, baseline.finish if baseline else None)
    out = arguments.out or (requests[0].out if len(requests) == 1 else _COMPILE_REPORT)
    return _conclude(merge([request.out for request in requests], out), out)


def _bench(arguments: Namespace) -> int:
    if arguments.threshold is not None and arguments.against is None:
        raise UsageError("--threshold is for a comparison; add --against REV")
    local = None
    if arguments.target is None:
        local = local_target(load_project(Path.cwd()).table, on_host=arguments.engine == "host")
        arguments.target = local.name
    request = make_request(options_of(arguments, bench=True), local)
    threshold = (
        request.project.settings.bench_threshold if arguments.threshold is None else arguments.threshold
    )
    with cancel_on_signals() as cancelled:
        return _conclude(bench(request, arguments.against, threshold, cancelled), request.out)


def _mutate(arguments: Namespace) -> int:
    only, check_bounds = _split(arguments.only), not arguments.no_bounds
    scope = Scope.of(options_of(arguments), arguments.count, only, check_bounds=check_bounds)
    with cancel_on_signals() as cancelled:
        findings = mutate(scope, cancelled)
    with contextlib.suppress(OSError):
        print_findings(findings)
    return findings.verdict.exit_code


def _matrix(arguments: Namespace) -> int:
    expect = [name.lower() for name in _split(arguments.expect)]
    options = {"history": arguments.history, "mixed_revisions": arguments.mixed_revisions}
    matrix = merge(arguments.inputs, arguments.out, expect, **options)
    return _conclude(publish(matrix, arguments.out) if arguments.github else matrix, arguments.out)


def _fleet(arguments: Namespace) -> int:
    words = _split(arguments.targets) or EVERYTHING
    project = load_project(Path.cwd())
    jobs = list_jobs(project, words, _split(arguments.variants), arguments.stage)
    if arguments.out:
        check_out_folder(arguments.out)
        write_durations(arguments.history, arguments.out / layout.DURATIONS)
        if arguments.history:
            columns = {job.column for job in jobs if job.column}
            freeze_records(arguments.history, arguments.out, columns, project.root)
    elif arguments.history:
        raise UsageError("--history gives durations, which need a folder to go to; add --out DIR")
    if arguments.github:
        set_outputs(outputs(jobs))
    rows = [[Cell(job.name), Cell(job.session), Cell(", ".join(job.labels) or "GitHub's")] for job in jobs]
    print_table(Table(["job", "nox session", "runner"], [rows]))
    return 0


def _slurm(arguments: Namespace) -> int:
    chosen = postings(load_project(Path.cwd()), _split(arguments.targets), _split(arguments.variants))
    chosen = [replace(posting, shards=arguments.shards or posting.shards) for posting in chosen]
    submission = Submission(arguments.out, arguments.history, arguments.passed_on, parse_run)
    return submission.submit(chosen, wait=arguments.wait)


def _repro(arguments: Namespace) -> int:
    record, checkout = find_record(arguments.run, arguments.test), load_project(Path.cwd()).root
    with cancel_on_signals() as cancelled:
        if arguments.shell:
            return open_shell(record, checkout, arguments.engine, cancelled)
        return repro(record, checkout, arguments.engine, cancelled, with_preceding=arguments.with_preceding)


def _bisect(arguments: Namespace) -> int:
    record, checkout = find_record(arguments.run, arguments.test), load_project(Path.cwd()).root
    with cancel_on_signals() as cancelled:
        print(one_line(bisect(record, checkout, arguments.good, arguments.engine, cancelled)))
    return 0


def _split(lists: Sequence[str]) -> list[str]:
    return [name for text in lists for name in text.replace(",", " ").split()]


def _conclude(matrix: Matrix, folder: Path) -> int:
    with contextlib.suppress(OSError):  # A log with no room must not cost the report.
        print_summary(summarise(matrix), folder)
    return matrix.verdict.exit_code
