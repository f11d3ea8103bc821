"""An xdist scheduler that keeps each group of tests on one worker."""

from collections.abc import Sequence
from typing import Any

import pytest
from xdist.scheduler import WorkStealingScheduling  # type: ignore[import-untyped]

from kernlane.model.plan import Case, units

# A worker starts a test only once it knows the next, or that there is none.
_MIN_QUEUE = 2
_PORTIONS_PER_WORKER = 4


class GroupScheduling(WorkStealingScheduling):  # type: ignore[misc]
    """Hands out whole groups, in portions that shrink as the end nears. It steals nothing.

    xdist's own scheduler for groups sends single tests, runs one that crashed again, and before version 3.9
    changes their ids.
    """

    def __init__(self, config: pytest.Config, log: Any, cases: Sequence[Case]) -> None:
        super().__init__(config, log)
        self._cases = {case.id: case for case in cases}

    def check_schedule(self) -> None:
        for node, queue in self.node2pending.items():
            while self.pending and len(queue) < _MIN_QUEUE and not node.shutting_down:
                portion = self._take_portion()
                queue.extend(portion)
                node.send_runtest_some(portion)
            if self.collection is not None and len(queue) < _MIN_QUEUE:
                node.shutdown()

    def _take_portion(self) -> list[int]:
        index_of = {self.collection[index]: index for index in self.pending}
        waiting = [self._cases[test] for test in index_of]
        seconds = sum(case.seconds for case in waiting) / (self.numnodes * _PORTIONS_PER_WORKER)
        portion = []
        # A group cannot be divided later, so none may be left for last.
        for unit in sorted(units(waiting), key=lambda unit: not unit[0].group):
            portion += [index_of.pop(case.id) for case in unit]
            seconds -= sum(case.seconds for case in unit)
            if seconds < 0 or unit[0].group:
                break
        self.pending[:] = index_of.values()
        return portion
