"""Where a replay may not get the code or the variables that the run did."""

import os
from collections.abc import Iterator

from kernlane.build.files import ignored_libraries
from kernlane.build.inputs import editable_installs
from kernlane.engines.base import Engine
from kernlane.engines.host import HostEngine
from kernlane.model.manifest import Manifest
from kernlane.repro.tree import Tree
from kernlane.source.snapshot import Source, listed, read_source


def gaps(run: Manifest, tree: Tree, engine: Engine) -> Iterator[str]:
    yield from source_gaps(run.source, tree, engine, is_built=bool(run.build))
    if unset := [name for name in run.passed_env if name not in os.environ]:
        yield f"the run was passed these variables, which are unset now: {listed(unset)}"


def source_gaps(source: Source, tree: Tree, engine: Engine, *, is_built: bool = False) -> Iterator[str]:
    if source.unrecorded:
        yield f"the run did not record these new or changed files: {listed(source.unrecorded)}"
    if lacking := tree.lacking_submodules() if source.commit else []:
        yield (
            f"these submodules are empty, as your checkout lacks their commits: {listed(lacking)}; "
            "run `git submodule update --init --recursive`, or `git fetch` in each"
        )
    if read_source(tree.root).digest != source.digest:
        why = "could not be restored whole" if source.commit else "is today's, as the run had no git"
        yield f"the source {why}"
    if not is_built and (libraries := ignored_libraries(tree.checkout)):
        yield (
            f"the copy lacks {listed(libraries)}, which git ignores; "
            "set build in [tool.kernlane] and run again, so that a replay builds too"
        )
    if isinstance(engine, HostEngine):
        for entry in filter(tree.is_in_checkout, engine.python_path):
            yield f"{entry} on PYTHONPATH is today's, as git ignores it"
        for name in sorted(set(_installed_from_checkout(tree, is_built=is_built))):
            yield (
                f"{name} is installed as editable from your checkout, so the test may import today's code "
                "instead of the run's; that cannot happen if pytest's pythonpath lists its folder"
            )


def _installed_from_checkout(tree: Tree, *, is_built: bool) -> Iterator[str]:
    """Less the project itself, if its build takes its place."""
    for name, folder in editable_installs():
        if tree.is_in_checkout(folder) and not (is_built and folder == tree.checkout):
            yield name
