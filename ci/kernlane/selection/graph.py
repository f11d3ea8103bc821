"""Which units lead to which: by the names in their source, and by the links that a run saw.

A test depends on all that its units lead to, whether or not it ran. That is how a constant, a device
function, or a function behind a warm cache is found.
"""

import ast
import posixpath
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from kernlane.contract.traces import ALL, BODY, HELPERS, PROCESS, VALUES, head, unit
from kernlane.selection.outline import Chain, Import, Outline, imports_of, loads_of, mentions_in

# Through these, code can reach any name in its file.
_REFLECTION = {("globals",), ("eval",), ("exec",), ("sys", "modules")}
_IMPLIED = ("__init__.py", "conftest.py")  # These are imported before the files beneath them.


class Route(NamedTuple):
    steps: int
    target: str


class Graph:
    def __init__(
        self, outlines: Mapping[str, Outline], links: Mapping[str, Iterable[str]], outside: Collection[str]
    ) -> None:
        """`outside` has the top-level modules that are known not to be the project's."""
        self._outlines = outlines
        self._modules = _modules_by_name(outlines, outside)
        self._users: dict[str, set[str]] = defaultdict(set)
        for user, used in [*links.items(), *(edge for file in outlines for edge in self._edges(file))]:
            for each in used:
                self._users[each].add(user)

    def leading_to(self, targets: Iterable[str]) -> dict[str, Route]:
        """Each unit that leads to a target, with its way to the nearest."""
        found = {target: Route(0, target) for target in sorted(targets)}
        pending = deque(found)
        while pending:
            used = pending.popleft()
            for user in self._users.get(used, ()):
                if user not in found:
                    found[user] = Route(found[used].steps + 1, found[used].target)
                    pending.append(user)
        return found

    def _edges(self, file: str) -> Iterator[tuple[str, Iterable[str]]]:
        outline, body = self._outlines[file], unit(file, BODY)
        definitions = outline.definitions
        yield body, self._bodies(file, outline.loads)
        folders = PurePosixPath(file).parents
        yield body, (unit(str(folder / name), BODY) for folder in folders for name in _IMPLIED)
        yield unit(file, ALL), (unit(file, name) for name in definitions)
        helpers = (name for name in definitions if not outline.is_test(name))
        yield unit(file, HELPERS), (body, *(unit(file, name) for name in helpers))
        yield unit(file, VALUES), (body, *self._values(file))
        for name, definition in definitions.items():
            own = [] if definition.is_import and name != BODY else definition.statements
            yield unit(file, name), (body, *self._mentioned(file, own))
            if outline.is_test(name):  # pytest collects a test that is only imported, too.
                yield unit(file, name), self._follow(file, (name,), set())

    def _mentioned(self, file: str, statements: list[ast.stmt]) -> Iterator[str]:
        mentions = mentions_in(statements)
        inner = defaultdict(list)
        for statement in mentions.imports:
            yield from self._bodies(file, loads_of(statement))
            for name, taken in imports_of(statement):
                inner[name].append(taken)
        for chain in mentions.chains:
            yield from self._follow(file, chain, set())
            for taken in inner.get(chain[0], ()):
                yield from self._follow_import(file, taken, chain[1:], set())
            if chain[:2] in _REFLECTION:
                yield unit(file, VALUES)
            if chain == ("__import__",):
                yield PROCESS
        for text in mentions.strings:
            yield from self._follow_import(file, Import(text), (), set())

    def _follow(self, file: str, chain: Chain, seen: set[tuple[str, Chain]]) -> Iterator[str]:
        """The units that a dotted name passes through. Its first need not exist, as it may have gone."""
        if (file, chain) in seen:
            return
        seen.add((file, chain))
        yield unit(file, chain[0])
        imports = self._outlines[file].imports
        for taken in imports.get(chain[0], ()):
            yield from self._follow_import(file, taken, chain[1:], seen)
        for star in imports.get("*", ()):
            yield from self._follow_import(file, Import(star.module), chain, seen)

    def _follow_import(
        self, file: str, taken: Import, rest: Chain, seen: set[tuple[str, Chain]]
    ) -> Iterator[str]:
        """Each further part of the name may be a definition in the module so far, or a module beneath it."""
        module, rest = taken.module, (taken.name, *rest) if taken.name else rest
        while rest:
            for found in self._find(file, module):
                yield from self._follow(found, rest, seen)
                if not (
                    rest[0] in self._outlines[found].definitions
                    or self._find(file, _beneath(module, rest[0]))
                ):
                    yield unit(found, "__getattr__")
            module, rest = _beneath(module, rest[0]), rest[1:]
        # The module itself is passed around. Its functions have probes, but its values have none.
        yield from (unit(found, VALUES) for found in self._find(file, module))

    def _values(self, file: str) -> Iterator[str]:
        outline = self._outlines[file]
        for name in outline.definitions:
            passed = list(self._follow(file, (name,), set()))
            yield from map(head, passed) if any(map(self._is_function, passed)) else passed
        for star in outline.imports.get("*", ()):
            yield from (unit(found, VALUES) for found in self._find(file, star.module))

    def _is_function(self, name: str) -> bool:
        file, _, name = name.rpartition("::")
        definition = self._outlines[file].definitions.get(name)
        return name != BODY and definition is not None and definition.is_function

    def _bodies(self, file: str, loads: Iterable[Import]) -> Iterator[str]:
        for load in loads:
            for module in (load.module, _beneath(load.module, load.name)):
                yield from (unit(found, BODY) for found in self._find(file, module))

    def _find(self, file: str, module: str) -> list[str]:
        """Every file that the name could mean, whatever `sys.path` holds."""
        if not (dots := len(module) - len(module.lstrip("."))):
            return self._modules.get(module, [])
        path = posixpath.normpath(posixpath.join(file, *[".."] * dots, *module[dots:].split(".")))
        return [name for name in (f"{path}.py", f"{path}/__init__.py") if name in self._outlines]


def _beneath(module: str, name: str) -> str:
    return module + name if module.endswith(".") else f"{module}.{name}"


def _modules_by_name(files: Iterable[str], outside: Collection[str]) -> dict[str, list[str]]:
    modules = defaultdict(list)
    for file in files:
        parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
        for start, top in enumerate(parts):
            if top not in outside:
                modules[".".join(parts[start:])].append(file)
    return modules
