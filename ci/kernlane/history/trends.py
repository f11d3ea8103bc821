"""Compare an entry with those before it, which come newest first. All pure."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from kernlane.history.entries import BenchmarkEntry, ColumnEntry
from kernlane.model.results import COLLECTION, SUITE, TEST_PROCESS, State, holders
from kernlane.model.timings import Timing
from kernlane.model.trends import Change, Trend
from kernlane.util.text import counted

_WINDOW = 14  # runs
_REACH = 100  # runs, in search of a last pass
_FLIPS_OF_A_FLAKY_TEST = 3  # Two are one breakage and its fix.
_DRIFT = 0.1  # of the tolerance
_NOISE_WIDTHS = 4
_LEAST_SLOWDOWN = 0.05  # Two cards of one model can differ by more than either's noise.
_MAD_TO_DEVIATION = 1.4826

Finding = tuple[Trend, str, str]  # With its test, and the detail.


def column_changes(now: ColumnEntry, earlier: Iterator[ColumnEntry]) -> list[Change]:
    recent = list(itertools.islice(earlier, _WINDOW))
    findings = [
        *_failing(now, itertools.chain(recent, itertools.islice(earlier, _REACH - _WINDOW))),
        *_fixed(now, recent),
        *_flaky([now, *recent]),
        *_drifting(now, recent),
        *_vanished(now, recent),
    ]
    return [Change(trend, now.name, test, detail) for trend, test, detail in findings]


def _verdict(entry: ColumnEntry, test: str) -> State | None:
    """The test's state, unless that says nothing about whether it works."""
    state = entry.states.get(test)
    return state if state and (state.is_pass or state.is_bad) else None


def _failing(now: ColumnEntry, earlier: Iterator[ColumnEntry]) -> Iterator[Finding]:
    """Go back as far as it takes to find each bad test's last pass."""
    first_bad = {test: now for test, state in now.states.items() if state.is_bad}
    last_good: dict[str, ColumnEntry] = {}
    open_cases = set(first_bad)
    while open_cases and (entry := next(earlier, None)):
        for test in list(open_cases):
            if state := _verdict(entry, test):
                (first_bad if state.is_bad else last_good)[test] = entry
        open_cases -= last_good.keys()
    for test, first in first_bad.items():
        good = f"last passed {last_good[test]}" if test in last_good else "no pass is on record"
        if first is now:
            yield Trend.NEWLY_FAILING, test, good
        else:
            yield Trend.STILL_FAILING, test, f"first bad run {first}; {good}"


def _ever(entries: Iterable[ColumnEntry], *, flaky_too: bool = False) -> dict[str, None]:
    """The tests that were bad in any of these runs."""
    states = {state for state in State if state.is_bad or (flaky_too and state is State.FLAKY)}
    return {test: None for entry in entries for test, state in entry.states.items() if state in states}


def _fixed(now: ColumnEntry, recent: Sequence[ColumnEntry]) -> Iterator[Finding]:
    for test in _ever(recent):
        last = next(entry for entry in recent if _verdict(entry, test))
        # With nothing changed, a pass is luck and no fix.
        unchanged = now.setup and now.setup == last.setup
        if now.states.get(test) is State.PASSED and last.states[test].is_bad and not unchanged:
            yield Trend.FIXED, test, f"{last.states[test]} {last}"


def _flaky(entries: Sequence[ColumnEntry]) -> Iterator[Finding]:
    for test in _ever(entries, flaky_too=True):
        runs = [(entry.setup, state) for entry in entries if (state := _verdict(entry, test))]
        retried = sum(state is State.FLAKY for _, state in runs)
        flips = sum(a.is_bad != b.is_bad for (_, a), (_, b) in itertools.pairwise(runs))
        bad, good = ({setup for setup, state in runs if setup and state.is_bad is b} for b in (True, False))
        if test not in entries[0].states:
            continue
        if retried:
            yield Trend.FLAKY, test, f"needed a retry in {retried} of its last {counted(len(runs), 'run')}"
        elif bad & good:
            yield Trend.FLAKY, test, "passed and failed with the same source, arguments, versions and driver"
        elif flips >= _FLIPS_OF_A_FLAKY_TEST:
            yield Trend.FLAKY, test, f"changed sides {flips} times in its last {len(runs)} runs"


def _drifting(now: ColumnEntry, recent: Sequence[ColumnEntry]) -> Iterator[Finding]:
    """Against the older half of the window, so that a slow creep adds up."""
    for test, share in now.tolerance_used.items():
        if share < _DRIFT or not now.states[test].is_pass:
            continue
        shares = [
            e.tolerance_used[test] for e in recent if test in e.tolerance_used and e.states[test].is_pass
        ]
        if shares and share >= (before := max(shares[len(shares) // 2 :])) + _DRIFT:
            yield Trend.DRIFTING, test, f"uses {share:.0%} of its tolerance, up from {before:.0%}"


def _vanished(now: ColumnEntry, recent: Sequence[ColumnEntry]) -> Iterator[Finding]:
    last = next((entry for entry in recent if entry.selection == now.selection and entry.is_whole), None)
    broken_suite = any(test.endswith(f"::{SUITE}") for test in now.states)
    if last is None or broken_suite or not now.is_whole:
        return
    # A fault of a file or a process goes away when it is mended.
    faults = {COLLECTION, TEST_PROCESS, *holders(test for test in now.states if "::" in test)}
    for test, state in last.states.items():
        if state in (State.SKIPPED, State.MISSING) or test in faults or test.endswith(f"::{SUITE}"):
            continue
        if now.states.get(test) is State.SKIPPED:
            yield Trend.VANISHED, test, f"now skipped; it ran {last}"
        elif test not in now.states and not any(_is_bad(now, holder) for holder in holders([test])):
            yield Trend.VANISHED, test, f"no longer collected; it ran {last}"


def _is_bad(entry: ColumnEntry, test: str) -> bool:
    return test in entry.states and entry.states[test].is_bad


def benchmark_changes(now: BenchmarkEntry, earlier: Iterator[BenchmarkEntry]) -> Iterator[Change]:
    recent = list(itertools.islice(earlier, _WINDOW))
    for row, timing in now.timings.items():
        before = [entry.timings[row] for entry in recent if row in entry.timings]
        if not before or (noise := _noise(timing, before)) is None:
            continue
        # The newer half shows a step after a gain, and the older half a slow creep.
        halves = before[: (len(before) + 1) // 2], before[len(before) // 2 :]
        usual = min(statistics.median(earlier.microseconds for earlier in half) for half in halves)
        if timing.microseconds - usual > max(_NOISE_WIDTHS * noise, _LEAST_SLOWDOWN * usual):
            detail = (
                f"{timing.microseconds:.1f} µs, {timing.microseconds / usual - 1:.0%} over the usual "
                f"{usual:.1f} ± {noise:.1f} of {counted(len(before), 'run')}"
            )
            yield Change(Trend.SLOWER, now.name, row, detail)


def _noise(now: Timing, before: Sequence[Timing]) -> float | None:
    """The larger of the scatter inside runs and between them. Without either, nothing can be told."""
    noises = [] if now.noise_microseconds is None else [now.noise_microseconds]
    if inside := [timing.noise_microseconds for timing in before if timing.noise_microseconds is not None]:
        noises.append(statistics.median(inside))
    if len(times := [timing.microseconds for timing in before]) >= 3:
        # A real change widens the first estimate, and one stray run the second.
        middle = statistics.median(times)
        around = statistics.median(abs(time - middle) for time in times)
        between = statistics.median(abs(a - b) for a, b in itertools.pairwise(times)) / math.sqrt(2)
        noises.append(_MAD_TO_DEVIATION * min(around, between))
    return max(noises, default=None)
