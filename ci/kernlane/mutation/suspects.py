"""Which tests could catch a mutant, and the order in which to ask them."""

import threading
from collections import Counter
from pathlib import Path

from kernlane.model.results import State, file_of
from kernlane.mutation.mutant import Mutant
from kernlane.selection.reach import Reach
from kernlane.selection.record import Record

_OVERHEAD_SECONDS = 0.1  # So that a test which does next to nothing is not first for that alone.


class Suspects:
    """Shared by all workers. It learns from each catch, so the order improves as a run goes on."""

    def __init__(self, record: Record, root: Path, *, is_interpreted: bool) -> None:
        self.seconds = {
            test: each.seconds for test, each in record.tests.items() if each.state is State.PASSED
        }
        self.distrusted: dict[str, str] = {}  # Tests that failed with no mutant, and how.
        self._reach = Reach(record, root)
        self._is_interpreted = is_interpreted
        self._catches = Counter[tuple[object, ...]]()
        self._lock = threading.Lock()

    def reaching(self, mutant: Mutant) -> list[str]:
        """In the interpreter, those that ran its line. On a card, those that depend on its function."""
        if self._is_interpreted:
            tests = list(self._reach.routes([mutant.block]))
        else:
            tests = [each.test for each in self._reach.tests_at(mutant.file, mutant.line)]
        return [test for test in tests if test in self.seconds and test not in self.distrusted]

    def in_order(self, mutant: Mutant) -> list[str]:
        """By the chance of a catch for each second spent."""
        passed, costs = Counter[str](), {}
        with self._lock:
            for test in sorted(self.reaching(mutant), key=lambda t: (-self._promise(mutant, t), t)):
                # Each case of a function, or test of a file, that passes makes the next less likely to fail.
                relatives = 1 + 2 * passed[_function_of(test)] + passed[file_of(test)] / 5
                passed.update([_function_of(test), file_of(test)])
                costs[test] = relatives / self._promise(mutant, test)
        return sorted(costs, key=costs.__getitem__)

    def note_catch(self, mutant: Mutant, test: str) -> None:
        with self._lock:
            self._catches.update(_likenesses(mutant, test).keys())

    def _promise(self, mutant: Mutant, test: str) -> float:
        chance = 1 + sum(weight for key, weight in _likenesses(mutant, test).items() if self._catches[key])
        return chance / (self.seconds[test] + _OVERHEAD_SECONDS)


def _likenesses(mutant: Mutant, test: str) -> dict[tuple[object, ...], int]:
    """Ways in which one catch foretells another, and how strongly."""
    return {
        (test, mutant.file, mutant.line): 20,
        (test, mutant.file, mutant.kind): 10,
        (test, mutant.file): 5,
        (_function_of(test), mutant.kind): 5,
        (file_of(test), mutant.kind): 2,
    }


def _function_of(test: str) -> str:
    return test.partition("[")[0]
