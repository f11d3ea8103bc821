"""Which of a record's tests depend on a piece of the source."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernlane.contract.traces import BODY, PROCESS, SESSION, unit
from kernlane.model.results import State
from kernlane.selection.files import outlines_of
from kernlane.selection.graph import Graph, Route
from kernlane.selection.outline import Outline
from kernlane.selection.record import Record


@dataclass(frozen=True)
class Reaching:
    test: str
    state: State
    seconds: float
    steps: (
        int  # 0 if the test was seen to call or launch it, 1 if it used something that names it, and so on.
    )


class Reach:
    """The source under `root` may differ from the record's.

    The way from a test to the nearest changed unit leads only through unchanged ones, so it is found all the
    same. `new_files` are those that the recorded run could not have loaded.
    """

    def __init__(self, record: Record, root: Path, new_files: Iterable[str] = ()) -> None:
        self._record = record
        self._used = {SESSION}.union(*(test.uses.split("\n") for test in record.tests.values()))
        names = {*record.loaded, *new_files}
        self.outlines = outlines_of(root, sorted(names))
        unread = names - self.outlines.keys()
        outlines = self.outlines | dict.fromkeys(unread, Outline(b""))
        self._graph = Graph(outlines, record.links | self._blind_links(unread), record.packages)

    def tests_at(self, file: str, line: int) -> list[Reaching]:
        """Those that depend on the top-level definition around the line: the nearest, then the quickest."""
        if file not in self.outlines:
            return []
        routes, tests = self.routes([unit(file, self.outlines[file].name_at(line))]), self._record.tests
        found = [Reaching(t, tests[t].state, tests[t].seconds, route.steps) for t, route in routes.items()]
        return sorted(found, key=lambda each: (each.steps, each.seconds, each.test))

    def routes(self, targets: Iterable[str]) -> dict[str, Route]:
        """For each test that depends on any of these units, its way to the nearest."""
        leading, routes = self._graph.leading_to(targets), {}
        for test, tested in self._record.tests.items() if leading else ():
            if used := leading.keys() & {SESSION, *tested.uses.split("\n")}:
                routes[test] = min(leading[name] for name in used)
        return routes

    def is_used(self, name: str) -> bool:
        return not self._used.isdisjoint(self._graph.leading_to([name]))

    def _blind_links(self, unread: set[str]) -> dict[str, tuple[str, ...]]:
        """Like another process, a file that cannot be parsed here may refer to anything."""
        links = self._record.links
        units = self._used.union(*links.values(), (unit(file, BODY) for file in unread))
        return {name: (*links.get(name, ()), PROCESS) for name in units if name.rpartition("::")[0] in unread}
