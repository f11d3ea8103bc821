"""pytest imports the conftest.py of each path at start-up, where one that fails would stop all the others."""

from pathlib import Path

import pytest

from kernlane.testing import internals

_BROKEN_FOLDERS = pytest.StashKey[list[Path]]()


def postpone_failure(config: pytest.Config, failure: Exception) -> None:
    """Start without the broken folder. Collection meets the failure again, and blames that folder alone.

    Any other failure is raised again.
    """
    if not (conftest := internals.broken_conftest(failure)):
        raise failure
    folder, options = conftest.parent, config.known_args_namespace
    named = options.file_or_dir or config.getini("testpaths") or ["."]
    others = [path for path in named if not _lies_in(path, folder)]
    if not others:
        raise failure
    config.stash.setdefault(_BROKEN_FOLDERS, []).append(folder)
    if len(others) < len(named):
        options.file_or_dir = others
        try:
            internals.load_initial_conftests(config)
        except Exception as another:
            postpone_failure(config, another)


def stand_in(config: pytest.Config, path: str) -> str:
    """The path, or else the broken folder that holds it, in which pytest would stop at "not found"."""
    broken = config.stash.get(_BROKEN_FOLDERS, [])
    return next((str(folder) for folder in broken if _lies_in(path, folder)), path)


def _lies_in(path: str, folder: Path) -> bool:
    return Path(path.partition("::")[0]).absolute().is_relative_to(folder)
