"""Checks of the engine, the cards' health and the disks. None of them stops a run."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from kernlane.config.request import Kind, Request
from kernlane.engines.choose import under_slurm
from kernlane.engines.containers.image_inputs import read_recipe
from kernlane.engines.containers.runtime import Runtime
from kernlane.model.hardware import GIB, Gpu, Health, Machine
from kernlane.preflight.gpu_locks import is_claimed
from kernlane.preflight.hardware_checks import Finding, Level
from kernlane.preflight.nvml import is_ambiguous, read_health
from kernlane.util.text import counted

# The driver itself keeps up to a gigabyte of a large card.
_IDLE_BYTES = 2 * GIB
_RESULTS_BYTES = GIB
_IMAGE_BYTES = 25 * GIB


def examine_engine(request: Request, runtime: Runtime | None) -> Finding:
    if runtime is None and request.kind is Kind.GPU and request.options.engine == "auto":
        fix = "install Docker, Podman or Apptainer, or pass --engine host"
        return Finding(
            "engine", Level.WARNING, f"no container engine is installed, so tests use the host's torch; {fix}"
        )
    if runtime and runtime.name != "apptainer" and under_slurm():
        leaves = f"{runtime.name}'s containers can leave this Slurm job's limit on memory"
        return Finding("engine", Level.WARNING, f"{leaves}; install Apptainer, whose containers do not")
    return Finding("engine", Level.OK, runtime.name if runtime else "host")


def examine_builder(request: Request, runtime: Runtime) -> Finding:
    if not (lack := runtime.lacks_for_builds()):
        return Finding("builder", Level.OK, "it can build an image")
    image = read_recipe(request.project, request.target.stack, None).name
    obtainable = request.project.settings.registry or runtime.image_id(image)
    return Finding("builder", Level.WARNING if obtainable else Level.PROBLEM, lack)


def examine_conditions(request: Request, machine: Machine, runtime: Runtime | None) -> Iterator[Finding]:
    health = read_health() if machine.gpus else {}
    if machine.gpus and is_ambiguous():
        unsure = "this machine's cards differ, and CUDA_VISIBLE_DEVICES is read as `nvidia-smi` numbers them"
        yield Finding(
            "numbering", Level.WARNING, f"{unsure}; set CUDA_DEVICE_ORDER=PCI_BUS_ID if that is meant"
        )
    for gpu in machine.gpus:
        yield _memory(gpu, health.get(gpu.uuid, Health()))
        yield _ecc(gpu, health.get(gpu.uuid, Health()))
    if runtime and machine.gpus and not request.target.device_flags:
        lack = runtime.lacks_for_gpus()
        yield Finding(
            "passthrough", Level.WARNING if lack else Level.OK, lack or "set up; a run tries it first"
        )
    yield _disk(request.out, _RESULTS_BYTES, "results")
    if runtime:
        yield _disk(Path(runtime.storage().text), _IMAGE_BYTES, "a new image")


def _memory(gpu: Gpu, health: Health) -> Finding:
    if is_claimed(gpu):
        return Finding(
            "memory", Level.WARNING, f"another run has {gpu.uuid}; a new one takes a free card, or waits"
        )
    if health.used_bytes is None:
        return Finding("memory", Level.UNKNOWN, f"{gpu.uuid} does not report it")
    used = f"{health.used_bytes / GIB:.1f} GiB of {gpu.uuid} is in use"
    if health.used_bytes > _IDLE_BYTES:
        return Finding("memory", Level.WARNING, f"{used}; end the processes that `nvidia-smi` lists")
    return Finding("memory", Level.OK, used)


def _ecc(gpu: Gpu, health: Health) -> Finding:
    if health.ecc_errors is None:
        return Finding("ECC", Level.UNKNOWN, f"{gpu.uuid} does not report it")
    errors = (
        f"{gpu.uuid} has had {counted(health.ecc_errors, 'uncorrected ECC error')} since its driver loaded"
    )
    if health.ecc_errors:
        return Finding("ECC", Level.WARNING, f"{errors}; reboot, and replace the card if they return")
    return Finding("ECC", Level.OK, errors)


def _disk(folder: Path, wanted: int, purpose: str) -> Finding:
    try:
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    except OSError as error:
        return Finding("disk", Level.UNKNOWN, f"{folder}: {error.strerror}")
    room = f"{free / GIB:.1f} GiB is free for {purpose} in {folder}"
    if free < wanted:
        return Finding("disk", Level.WARNING, f"{room}; make room for {wanted // GIB} GiB")
    return Finding("disk", Level.OK, room)
