"""What the user asked to have mutated, and the mutants that this leaves."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

from kernlane.config.columns import BOUNDS, mutate_job
from kernlane.config.request import RESULTS, Kind, Options, Request, make_request
from kernlane.contract import layout
from kernlane.model.results import file_of
from kernlane.mutation.changed_lines import changed_lines
from kernlane.mutation.mutant import Mutant
from kernlane.mutation.sites import KernelFile
from kernlane.selection.files import listed_files
from kernlane.util.errors import UsageError, suggest
from kernlane.util.stamped_files import check_out_folder, resolved

_JIT = re.compile(rb"^\s*@[\w.]*jit\b", re.MULTILINE)
_TEST_FILES = ("test_*.py", "*_test.py")
_REPEATED = ("engine", "variant", "stack", "base_image", "stage", "timeout")  # In a replay's command.


@dataclass(frozen=True)
class Scope:
    options: Options  # As they were given.
    count: int | None
    only: tuple[str, ...]
    request: Request  # Of the baseline, which is the run of the tests with no mutant.
    files: dict[str, KernelFile]
    out: Path

    @classmethod
    def of(cls, options: Options, count: int | None, only: Sequence[str], *, check_bounds: bool) -> Self:
        # The seed is the sample's alone, so that a mutant's fate does not depend on it.
        whole = replace(options, seed=0, shards=1, shard=None, resume=False, changed_since=None)
        asked = make_request(whole)
        if options.shard and options.shard > (options.shards or 0):
            raise UsageError(f"there is no shard {options.shard}; give --shards N, and count --shard from 1")
        if asked.options.sanitize not in (None, BOUNDS):
            raise UsageError(f"mutate cannot run under {asked.options.sanitize}; choose another variant")
        check_out_folder(out := resolved(options.out or RESULTS / mutate_job(asked.column)))
        files, tests = _kernels_and_tests(asked.project.root, asked.selection.paths if options.paths else ())
        baseline = out / layout.BASELINE.name(options.shard or layout.ALL)
        whole = replace(
            whole,
            paths=tuple(str(asked.project.root / path) for path in tests),
            sanitize=BOUNDS if asked.kind is Kind.CPU and check_bounds else None,
            out=baseline,
            changed_since=baseline if baseline.exists() else None,
        )
        request = make_request(whole)
        # A script runs in a process of its own, which would not see the mutant.
        selection = replace(request.selection, scripts=())
        if request.kind is Kind.CPU:
            probes = ("-p", "kernlane.testing.mutants.blocks")
            selection = replace(selection, pytest_args=(*selection.pytest_args, *probes))
        return cls(options, count, tuple(only), replace(request, selection=selection), files, out)

    @property
    def folder(self) -> Path:
        """Of the report. A replay leaves that of the run which it came from."""
        return self.out / layout.REPLAY if self.only else self.out

    def mutants(self) -> list[Mutant]:
        """Of all shards, in the seed's order. Another mutant more or less does not reorder the rest."""
        mutants = [mutant for file in self.files.values() for mutant in file.mutants()]
        if self.only:
            by_id = {mutant.id: mutant for mutant in mutants}
            if unknown := next((name for name in self.only if name not in by_id), None):
                fix = suggest(unknown, by_id) if len(by_id) < 10 else "take its id from a new report"
                raise UsageError(f"there is no mutant {unknown}, so its code may have changed; {fix}")
            return [by_id[name] for name in dict.fromkeys(self.only)]
        if since := self.options.changed_since:
            changed = changed_lines(since, self.request, self.files.values())
            mutants = [mutant for mutant in mutants if not changed[mutant.file].isdisjoint(mutant.lines)]
        return sorted(mutants, key=lambda m: hashlib.sha256(f"{self.options.seed} {m.id}".encode()).digest())

    def share(self, mutants: Sequence[Mutant]) -> tuple[Sequence[Mutant], int]:
        """This shard's mutants, and how many of them are to be counted."""
        shard, shards = (self.options.shard, self.options.shards) if self.options.shard else (1, 1)
        count = min(self.count or len(mutants), len(mutants))
        return mutants[shard - 1 :: shards], len(range(shard - 1, count, shards or 1))

    def replay(self, mutant: Mutant) -> str:
        """The command that tries this mutant again, from the same working directory."""
        options, words = self.options, ["kernlane", "mutate", self.request.target.name]
        words += options.paths
        for name in _REPEATED:
            if (value := getattr(options, name)) != getattr(Options, name):
                words += [f"--{name.replace('_', '-')}", f"{value:.15g}" if name == "timeout" else value]
        words += [f"--env={name}={value}" for name, value in options.env]
        words += (
            ["--no-bounds"] if self.request.kind is Kind.CPU and not self.request.options.sanitize else []
        )
        words += ["--out", str(options.out)] if options.out else []
        words += ["--only", mutant.id, *(["--", *options.pytest_args] if options.pytest_args else [])]
        return shlex.join(words)


def _kernels_and_tests(root: Path, paths: Sequence[str]) -> tuple[dict[str, KernelFile], list[str]]:
    """A path may hold either, or both. Where no path holds kernels, all the project's are meant."""
    python = sorted({n for n in listed_files(root) if n.endswith(".py") and not n.startswith("../")})
    of_tests = [name for name in python if any(map(PurePosixPath(name).match, _TEST_FILES))]
    # A kernel that lies among the tests only serves them, unless the user names its file.
    sources = [name for name in python if name not in of_tests and not _is_among_tests(name)]
    files: dict[str, KernelFile] = {}
    tests = []
    for path in paths:
        is_file = (root / path).is_file() and path.endswith(".py") and path not in of_tests
        files |= (kernels := _kernel_files(root, [path] if is_file else _within(path, sources)))
        if not kernels or _within(path, of_tests):
            tests.append(path)
    if not (files := files or _kernel_files(root, sources)):
        raise UsageError(f"{root} has no @triton.jit function outside its tests; name a file that has one")
    return files, tests


def _kernel_files(root: Path, names: Sequence[str]) -> dict[str, KernelFile]:
    likely = [name for name in names if (root / name).is_file() and _JIT.search((root / name).read_bytes())]
    return {name: file for name in likely if (file := KernelFile.read(root, name)).functions}


def _within(path: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if PurePosixPath(name).is_relative_to(file_of(path))]


def _is_among_tests(name: str) -> bool:
    return not {"test", "tests", "conftest.py"}.isdisjoint(PurePosixPath(name).parts)
