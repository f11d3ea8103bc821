"""`kernlane lock`: pin a stack's packages and the project's by hash, and its base image by digest."""

import hashlib
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernlane.config.requirements import package_of, read_setting_file, requirement_lines
from kernlane.config.settings import Project
from kernlane.engines.containers import lockfile
from kernlane.engines.containers.lockfile import lock_path, locked_base, locked_versions, own_lock_path
from kernlane.engines.containers.resolver import check_wheels, resolve
from kernlane.util.errors import UsageError
from kernlane.util.text import say

# What the test side, the recipes and a setup.py import, beside torch and Triton.
PACKAGES = ("numpy", "pytest", "pytest-xdist", "rich", "setuptools", "wheel")
_NAMES_A_FILE = re.compile(r"-[rce]|--(requirement|constraint|editable)\b|[./]|(.*@ ?)?file:")
_FROM_GIT = re.compile(r"^\S+ @ git\+.*\n", re.MULTILINE)


def write_locks(project: Project, names: Sequence[str], *, upgrade: bool, ask_digest: bool) -> Iterator[Path]:
    """Yield each file as it is written. Without names, lock every stack that the project uses."""
    stacks = dict.fromkeys(name.lower() for name in names) or _stacks_in_use(project)
    jobs = [(each, stack) for stack in stacks for each in _with_each_variant(project, stack)]
    for each, stack in jobs:
        _check(each, stack)
    for each, stack in jobs:
        path, text = own_lock_path(each, stack), _lock(each, stack, upgrade=upgrade, ask_digest=ask_digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        yield path


def pinned_base(base: str, old_lock: str) -> str:
    """`base` with the digest that its registry gives, or if that does not answer, as the old lock had it."""
    if "@" in base:
        return base
    try:
        # The raw document is the index of all architectures, so its digest serves each of them.
        inspect = ["skopeo", "inspect", "--raw", f"docker://{base}"]
        index = subprocess.run(inspect, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError) as error:
        why = "skopeo is not installed" if isinstance(error, OSError) else "its registry did not give it"
        say(f"warning: the digest of {base} is left as it was: {why}")
        return locked_base(old_lock, base)
    return f"{base}@sha256:{hashlib.sha256(index).hexdigest()}"


def _stacks_in_use(project: Project) -> list[str]:
    settings, table = project.settings, project.table
    targets = [*([] if settings.needs_gpu else ["cpu"]), *settings.fleet, *settings.targets]
    names = {table.find(target).stack for target in targets} | set(map(str.lower, settings.stacks))
    names |= {variant.stack for variant in settings.variants.values() if variant.stack}
    names |= {name for name in table.stacks if own_lock_path(project, name).exists()}
    # A project's own Dockerfile may bring its packages in its own way.
    if lockable := [
        n for n in sorted(names) if not table.stack(n).dockerfile or lock_path(project, n).exists()
    ]:
        return lockable
    raise UsageError("the settings use no stack that needs a lock; name one, as in `kernlane lock cu130`")


def _with_each_variant(project: Project, stack: str) -> Iterator[Project]:
    yield project
    for name, variant in project.settings.variants.items():
        if variant.requirements and variant.stack in (None, stack):
            yield project.with_variant(name)


def _check(project: Project, stack: str) -> None:
    path = own_lock_path(project, stack)
    if (old := _text_of(path)).strip() and not re.match(r"# The .* Written by `", old):
        raise UsageError(f"kernlane did not write {path}; move it away, or name only other stacks")
    if line := next(filter(_NAMES_A_FILE.match, requirement_lines(project)), None):
        raise UsageError(f"the requirement {line!r} names a file, which no image can see; list its packages")


def _lock(project: Project, name: str, *, upgrade: bool, ask_digest: bool) -> str:
    stack, extras = project.table.stack(name), requirement_lines(project)
    what = f"the {name} stack" + (f" for {project.variant_name}" if project.variant_name else "")
    old = _text_of(lock_path(project, name))
    wanted = [*PACKAGES, *(f"{package}=={pin}" for package, pin in stack.pins.items()), *extras]
    wanted += [f"--no-binary {package_of(line)}" for line in extras if re.search(r"@ ?git\+", line)]
    pinned = resolve(wanted, "" if upgrade else _versions_only(old), what)
    # pip needs the same indexes, and leave to build the same packages from source.
    body = "".join(f"{line}\n" for line in extras if line.startswith("-")) + _FROM_GIT.sub("", pinned)
    for architecture in stack.architectures:
        fix = f"take that out of architectures in [tool.kernlane.stacks.{name}] if you have no such machine"
        check_wheels(body, architecture, f"{what} lacks a wheel for {architecture} ({fix})")

    header = [f"# The {name} stack, for {' and '.join(stack.architectures)}. {lockfile.SIGNATURE}"]
    if stack.base:
        base = pinned_base(stack.base, old) if ask_digest else locked_base(old, stack.base)
        header.append(f"{lockfile.BASE_PREFIX}{base}")
        _warn_of_another_cuda(name, base, locked_versions(body))
    header += [f"{lockfile.REQUIRES_PREFIX}{line}" for line in extras]
    header += [f"{lockfile.UNHASHED_PREFIX}{line.strip()}" for line in _FROM_GIT.findall(pinned)]
    return "\n".join([*header, body])


def _versions_only(lock: str) -> str:
    """Its hashes may be those of another index."""
    pins = [f"{package}=={version}" for package, version in locked_versions(lock).items()]
    return "\n".join([*pins, *lockfile.header_values(lock, lockfile.UNHASHED_PREFIX)])


def _warn_of_another_cuda(name: str, base: str, versions: dict[str, str]) -> None:
    """torch refuses to build an extension with an nvcc of another major version."""
    toolkit = re.search(r"/cuda:(\d+)\.", base)
    runtime = next((v for package, v in versions.items() if package.startswith("nvidia-cuda-runtime")), None)
    if toolkit and runtime and not runtime.startswith(f"{toolkit[1]}."):
        say(
            f"warning: this torch is for CUDA {runtime}, and the base has CUDA {toolkit[1]}; "
            f"to build extensions, set base in [tool.kernlane.stacks.{name}] to one that agrees"
        )


def _text_of(path: Path) -> str:
    return read_setting_file(path, "the stack's lock") if path.exists() else ""
