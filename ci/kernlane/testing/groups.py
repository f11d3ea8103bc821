"""Tests that must stay together: those of one `xdist_group`, and with `isolate = "file"`, of one file."""

from collections.abc import Iterable

import pytest

from kernlane.model.results import file_of


def find_groups(items: Iterable[pytest.Item], *, by_file: bool) -> dict[str, str]:
    """The group of each test that has one. Two groups with a test in common are one."""
    joined_to: dict[str, str] = {}

    def leader(name: str) -> str:
        while name in joined_to:
            name = joined_to[name]
        return name

    groups = {}
    for item in items:
        marks = item.iter_markers("xdist_group")
        names = [f"@{mark.args[0] if mark.args else mark.kwargs.get('name', 'default')}" for mark in marks]
        if names := names + [file_of(item.nodeid)] * by_file:
            groups[item.nodeid], *others = sorted(set(map(leader, names)))
            joined_to |= dict.fromkeys(others, groups[item.nodeid])
    return {test: leader(name) for test, name in groups.items()}
