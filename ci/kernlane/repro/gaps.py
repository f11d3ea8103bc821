"""Where the code that a replay runs may not be the code that the run did."""

import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernlane.engines.base import Engine
from kernlane.engines.host import HostEngine
from kernlane.repro.tree import Tree
from kernlane.source.snapshot import Source, listed, read_source
from kernlane.util.git import list_files

_SUBMODULE_MODE = "160000"


def source_gaps(source: Source, tree: Tree, engine: Engine) -> Iterator[str]:
    if source.unrecorded:
        yield f"the run did not record these new or changed files: {listed(source.unrecorded)}"
    rows = list_files(tree.top, "--stage") if source.commit else []
    if submodules := [row.partition("\t")[2] for row in rows if row.startswith(_SUBMODULE_MODE)]:
        yield f"these submodules are not restored: {listed(submodules)}"
    if read_source(tree.root).digest != source.digest:
        why = "could not be restored whole" if source.commit else "is today's, as the run had no git"
        yield f"the source {why}"
    if isinstance(engine, HostEngine):
        for entry in filter(tree.is_in_checkout, engine.python_path):
            yield f"{entry} on PYTHONPATH is today's, as git ignores it"
        for name in sorted(set(_editable_packages(tree))):
            yield f"{name} is installed from today's checkout, which counts unless its folder is on the path"


def _editable_packages(tree: Tree) -> Iterator[str]:
    for package in importlib.metadata.distributions():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        is_editable = origin.get("dir_info", {}).get("editable")
        if is_editable and tree.is_in_checkout(Path(unquote(urlsplit(origin["url"]).path))):
            yield package.name
