"""What has changed since a record was made, as the units that a test may depend on."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import PurePosixPath

from kernlane.contract.layout import ACCEPTED_MUTANTS
from kernlane.contract.traces import BODY, PROCESS, head, unit
from kernlane.model.results import file_of
from kernlane.selection.files import Files, outlines_of
from kernlane.selection.outline import EFFECTS, MAIN, Outline
from kernlane.selection.reach import Reach
from kernlane.selection.record import Record

_PROSE = {".md", ".rst", ".adoc"}
_PROSE_NAMES = {"AUTHORS", "CODEOWNERS", "COPYING", "LICENCE", "LICENSE", "NOTICE", "README"}
_PROSE_NAMES |= {ACCEPTED_MUTANTS}
_PICTURES = {".gif", ".jpeg", ".jpg", ".png", ".svg", ".webp"}  # Prose only in a folder of docs.
# These take effect by their name alone, before any test.
_SETUP_FILES = {"setup.py", "sitecustomize.py", "usercustomize.py"}
_NO_EFFECTS = Outline(b"").digests()[EFFECTS]


class UnboundedChangeError(Exception):
    """Any test may be affected. The message says why."""


class Changes:
    """`tests` are today's. `builds` says that the project has a build command."""

    def __init__(self, record: Record, today: Files, tests: Collection[str], *, builds: bool) -> None:
        self._record, self._root, self._builds = record, today.root, builds
        self._files = files = today.digests(record.unlisted)
        self._unlisted = set(record.unlisted) - today.listed.keys()
        self._test_files = set(map(file_of, [*tests, *record.tests]))
        self._scripts = self._test_files & {*tests, *record.tests}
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
            reason = f"it runs code unseen, in a process or from a string, which may use {code}"
            reasons = dict.fromkeys(self.reach.routes([PROCESS]), reason)
        routes = self.reach.routes(labels) if labels else {}
        return reasons | {test: f"it depends on {labels[route.target]}" for test, route in routes.items()}

    def _in_file(self, name: str) -> Iterator[tuple[str, str]]:
        path = PurePosixPath(name)
        yield name, name  # To a test that reads it, even a comment matters.
        if name in self._unlisted and path.suffix not in (".py", ".so"):
            return
        if name not in self._files and name not in self._test_files:
            # Nothing shows who only asks whether a file exists.
            raise UnboundedChangeError(f"{name} has gone, and any test may depend on it")
        if _is_prose(path):
            if not _is_for_people(path):
                yield PROCESS, name
        elif path.suffix == ".py" and not (name.startswith("../") or (self._root / name).is_symlink()):
            yield from self._in_python(name)
        else:
            # Compilers and libraries in C read files unseen.
            raise UnboundedChangeError(f"{name} has changed, and any test may depend on it")

    def _in_python(self, name: str) -> Iterator[tuple[str, str]]:
        outline = outlines_of(self._root, [name]).get(name) if name in self._files else Outline(b"")
        before, now = self._record.definitions.get(name, {}), outline.digests() if outline else {}
        if now and now == before and name in self._files:
            return
        if why := self._why_unbounded(name, before, now):
            raise UnboundedChangeError(f"{name} has changed, and {why}")
        yield PROCESS, name
        if not (outline and before and name in self._record.loaded):
            yield from ((unit(name, each), name) for each in [BODY, *before])
            return
        # A mistake in a function's inside cannot break the import. Elsewhere it can, though no test uses it.
        functions = {key for key, each in outline.definitions.items() if each.is_function}
        for each in sorted(key for key in {*before, *now} if before.get(key) != now.get(key)):
            owner = each.removesuffix(head(""))
            label = name if each in (BODY, EFFECTS) else unit(name, owner)
            yield unit(name, each), label
            if not (each in {*functions, MAIN, "__doc__"} or self.reach.is_used(unit(name, owner))):
                yield unit(name, BODY), label

    def _why_unbounded(self, name: str, before: dict[str, str], now: dict[str, str]) -> str:
        path, record = PurePosixPath(name), self._record
        shares_a_process = name in {*record.loaded, *self._test_files} and name not in self._scripts
        if shares_a_process and now and now[EFFECTS] != before.get(EFFECTS, _NO_EFFECTS):
            return "what it does when it is imported can affect any test"
        if name in self._test_files:
            return ""
        if path.name == "conftest.py":
            is_above_tests = any(path.parent in PurePosixPath(file).parents for file in self._test_files)
            if is_above_tests or name in record.loaded:
                return "a conftest.py can affect any test"
        if name in record.unwatched:
            return "the earlier run could not see which tests use it"
        if path.name in _SETUP_FILES or (self._builds and (MAIN in now or name not in record.watched)):
            return "a build may use it"
        if name in record.watched:
            return "" if before and now else "it cannot be compared with what it was"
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
    is_picture = path.suffix.lower() in _PICTURES and _is_in_docs(path)
    return path.suffix.lower() in _PROSE or path.name.removesuffix(".txt") in _PROSE_NAMES or is_picture


def _is_for_people(path: PurePosixPath) -> bool:
    """Other prose may be a test's data, such as the output that it expects."""
    return len(path.parts) == 1 or path.stem in _PROSE_NAMES or _is_in_docs(path)


def _is_in_docs(path: PurePosixPath) -> bool:
    return not {"doc", "docs", ".github"}.isdisjoint(path.parts)
