"""Compare a column's entry with those before it, which come newest first. All pure."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from kernlane.history.entries import ColumnEntry
from kernlane.model.results import BUILD, COLLECTION, SUITE, TEST_PROCESS, State, holders
from kernlane.model.signature import XPASS
from kernlane.model.trends import Change, ColumnPast, Onset, PastRun, Trend
from kernlane.util.text import counted

WINDOW = 14  # runs
_REACH = 100  # runs, in search of a last pass
_FLIPS_OF_A_FLAKY_TEST = 3  # Two are one breakage and its fix.
_DRIFT = 0.1  # of the tolerance

Finding = tuple[Trend, str, str]  # With its test, and the detail.


def column_trends(now: ColumnEntry, earlier: Iterator[ColumnEntry]) -> tuple[ColumnPast, list[Change]]:
    recent = list(itertools.islice(earlier, WINDOW))
    onsets = _onsets(now, itertools.chain(recent, itertools.islice(earlier, _REACH - WINDOW)))
    findings = [
        *itertools.starmap(_failing, onsets.items()),
        *_fixed(now, recent),
        *_flaky([now, *recent]),
        *_drifting(now, recent),
        *_vanished(now, recent),
    ]
    shown = [*reversed(recent[: WINDOW - 1]), now]
    past = ColumnPast(tuple(entry.run for entry in shown), tuple(_states(e, now) for e in shown), onsets)
    return past, [Change(trend, now.name, test, detail) for trend, test, detail in findings]


def _states(entry: ColumnEntry, now: ColumnEntry) -> dict[str, State]:
    """With the passes that are only implied."""
    absent = now.causes.keys() - entry.states.keys()
    implied = {test: state for test in absent if (state := entry.state_of(test))}
    return entry.states | implied if implied else entry.states


def _verdict(entry: ColumnEntry, test: str) -> State | None:
    """The test's state, unless that says nothing about whether it works."""
    state = entry.states.get(test)
    return state if state and (state.is_pass or state.is_bad) else None


def _onsets(now: ColumnEntry, earlier: Iterator[ColumnEntry]) -> dict[str, Onset]:
    """Go back as far as it takes to find each bad test's last pass."""
    first_bad = {test: now for test, state in now.states.items() if state.is_bad}
    last_good: dict[str, PastRun] = {}
    open_cases, changed = set(first_bad), set()
    while open_cases and (entry := next(earlier, None)):
        for test in open_cases:
            state = entry.state_of(test)
            if state is None or state in (State.SKIPPED, State.MISSING):
                continue
            if state.is_pass:
                last_good[test] = entry.run
            elif test in changed or not _same_cause(now, entry, test):
                changed.add(test)
            else:
                first_bad[test] = entry
        open_cases -= last_good.keys()
    return {
        test: Onset(first is now, first.run, last_good.get(test), test in changed)
        for test, first in first_bad.items()
    }


def _same_cause(now: ColumnEntry, then: ColumnEntry, test: str) -> bool:
    """Where the earlier cause is not on record, only a crash, a hang or a strict pass is surely another."""
    if test in then.causes:
        return then.causes[test] == now.causes[test]
    states = {now.states[test], then.states[test]}
    is_sharp = now.causes[test] == XPASS or not states.isdisjoint({State.CRASHED, State.TIMEOUT})
    return len(states) == 1 or not is_sharp


def _failing(test: str, onset: Onset) -> Finding:
    good = f"last passed {onset.last_good}" if onset.last_good else "no pass is on record"
    if onset.is_new:
        return Trend.NEWLY_FAILING, test, f"its cause has changed; {good}" if onset.had_other_cause else good
    parts = [f"first bad run {onset.first_bad.time}", good, onset.blame]
    return Trend.STILL_FAILING, test, "; ".join(filter(None, parts))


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
    if last is None or broken_suite or BUILD in now.states or not now.is_whole:
        return
    # A fault of a file or a process goes away when it is mended.
    faults = {BUILD, COLLECTION, TEST_PROCESS, *holders(test for test in now.states if "::" in test)}
    for test, state in last.states.items():
        if state in (State.SKIPPED, State.MISSING) or test in faults or test.endswith(f"::{SUITE}"):
            continue
        if now.states.get(test) is State.SKIPPED:
            yield Trend.VANISHED, test, f"now skipped; it ran {last}"
        elif test not in now.states and not any(_is_bad(now, holder) for holder in holders([test])):
            yield Trend.VANISHED, test, f"no longer collected; it ran {last}"


def _is_bad(entry: ColumnEntry, test: str) -> bool:
    return test in entry.states and entry.states[test].is_bad
