"""Where an earlier revision runs beside the checkout, make sure that it is the one which gets imported."""

import sys
from collections.abc import Generator
from pathlib import Path

import pytest


class OwnSource:
    """Fails each test once a module has come from the checkout. That would be compared with itself."""

    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout
        self._cleared: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        yield
        for name in sorted(sys.modules.keys() - self._cleared):
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if name.partition(".")[0] != "kernlane" and self._has_twin(file, item.config.rootpath):
                fix = "have the tests find it from the project's root, or set build in [tool.kernlane]"
                pytest.fail(f"it imports {file}, and not its own revision's copy; {fix}", pytrace=False)
            self._cleared.add(name)

    def _has_twin(self, file: object, root: Path) -> bool:
        """A file with none, as in a virtual environment inside the checkout, is no part of the source."""
        if not isinstance(file, str) or not (path := Path(file).resolve()).is_relative_to(self._checkout):
            return False
        return not path.is_relative_to(root) and (root / path.relative_to(self._checkout)).exists()
