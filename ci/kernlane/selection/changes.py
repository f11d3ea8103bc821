"""What has changed since a record was made, as the units that a test may depend on."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import PurePosixPath

from kernlane.contract.traces import BODY, PROCESS, unit
from kernlane.selection.files import Files, outlines_of
from kernlane.selection.outline import MAIN, Outline
from kernlane.selection.reach import Reach
from kernlane.selection.record import Record

_PROSE = {".md", ".rst", ".adoc"}
_PROSE_NAMES = {"AUTHORS", "CODEOWNERS", "COPYING", "LICENCE", "LICENSE", "NOTICE", "README"}
_PICTURES = {".gif", ".jpeg", ".jpg", ".png", ".svg", ".webp"}  # Prose only in a folder of docs.
# These take effect by their name alone, before any test.
_SETUP_FILES = {"setup.py", "sitecustomize.py", "usercustomize.py"}


class UnboundedChangeError(Exception):
    """Any test may be affected. The message says why."""


class Changes:
    """`test_files` hold today's tests. `builds` says that the project has a build command."""

    def __init__(self, record: Record, today: Files, test_files: Collection[str], *, builds: bool) -> None:
        self._record, self._root, self._builds = record, today.root, builds
        self._files = files = today.digests(record.unlisted)
        self._unlisted = set(record.unlisted) - today.listed.keys()
        self._test_files = {*test_files, *(test.partition("::")[0] for test in record.tests)}
        self._changed = sorted(n for n in {*files, *record.files} if files.get(n) != record.files.get(n))

    @cached_property
    def reach(self) -> Reach:
        new = [name for name in self._changed if name not in self._record.files and name.endswith(".py")]
        return Reach(self._record, self._root, new)

    def tests_affected(self) -> dict[str, str]:
        """Those of the record that depend on a change, each with the reason. Raises if any test may."""
        labels: dict[str, str] = {}  # What to call each unit that has changed.
        for name in self._changed:
            for changed, label in self._in_file(name):
                labels.setdefault(changed, label)
        reasons = {}
        if code := labels.pop(PROCESS, None):
            reason = f"it starts another process, which may use {code}"
            reasons = dict.fromkeys(self.reach.routes([PROCESS]), reason)
        routes = self.reach.routes(labels) if labels else {}
        return reasons | {test: f"it depends on {labels[route.target]}" for test, route in routes.items()}

    def _in_file(self, name: str) -> Iterator[tuple[str, str]]:
        path = PurePosixPath(name)
        if _is_prose(path) or (name in self._unlisted and path.suffix not in (".py", ".so")):
            yield name, name
        elif path.suffix == ".py" and not (name.startswith("../") or (self._root / name).is_symlink()):
            yield from self._in_python(name)
        else:
            # Compilers and libraries in C read files unseen.
            raise UnboundedChangeError(f"{name} has changed, and any test may depend on it")

    def _in_python(self, name: str) -> Iterator[tuple[str, str]]:
        outline = outlines_of(self._root, [name]).get(name) if name in self._files else Outline(b"")
        before, now = self._record.definitions.get(name), outline and outline.digests()
        if now and now == before and name in self._files:
            return
        if why := self._why_unbounded(name, is_understood=bool(before and now)):
            raise UnboundedChangeError(f"{name} has changed, and {why}")
        yield from ((each, name) for each in (name, PROCESS))
        if not (outline and before and now and name in self._record.loaded):
            yield from ((unit(name, each), name) for each in [BODY, *(before or ())])
            return
        for each in sorted(key for key in {*before, *now} if before.get(key) != now.get(key)):
            changed = unit(name, each)
            yield changed, name if each == BODY else changed
            # What no test uses can still break the import, or act on it. A function's inside cannot.
            is_function = each in outline.definitions and outline.definitions[each].is_function
            if not (is_function or each in (MAIN, "__doc__") or self.reach.is_used(changed)):
                yield unit(name, BODY), changed

    def _why_unbounded(self, name: str, *, is_understood: bool) -> str:
        path, record = PurePosixPath(name), self._record
        if name in self._test_files:
            return ""
        if path.name == "conftest.py":
            is_above_tests = any(path.parent in PurePosixPath(file).parents for file in self._test_files)
            if is_above_tests or name in record.loaded:
                return "a conftest.py can affect any test"
        if name in record.unwatched:
            return "the earlier run could not see which tests use it"
        if name in record.watched:
            return (
                "" if is_understood or name not in self._files else "it cannot be compared with what it was"
            )
        if path.name in _SETUP_FILES or self._builds:
            return "a build may use it"
        if package := next((top for top in self._top_level_names(path) if top in record.packages), None):
            return f"the tests imported {package} from somewhere else"
        return ""

    def _top_level_names(self, path: PurePosixPath) -> Iterator[str]:
        """The packages or modules that the file could be imported as part of."""
        for part in (path, *path.parents[:-1]):
            is_importable = part == path or f"{part}/__init__.py" in self._files
            if is_importable and f"{part.parent}/__init__.py" not in self._files:
                yield part.stem


def _is_prose(path: PurePosixPath) -> bool:
    is_picture = path.suffix.lower() in _PICTURES and not {"doc", "docs"}.isdisjoint(path.parts)
    return path.suffix.lower() in _PROSE or path.name.removesuffix(".txt") in _PROSE_NAMES or is_picture
