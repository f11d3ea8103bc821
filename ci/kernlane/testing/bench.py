"""The `bench` fixture. `kernlane bench` times what it is given, and any other run only checks it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import pytest

from kernlane.contract.messages import BenchStage, Job
from kernlane.model.samples import CallTimes, MeasuredRow
from kernlane.testing import gpu
from kernlane.testing.recorder import MEASURED
from kernlane.testing.stopwatch import Call, DeviceStopwatch, Stopwatch, card_rates
from kernlane.util.text import first_line


class Bench:
    """The type of the `bench` fixture. Each call of it makes one row of `bench.json`."""

    def __init__(self, item: pytest.Item, job: Job | None) -> None:
        self._item = item
        self._orders = job.bench if job else None
        self._has_card = bool(job and job.gpus)

    def __call__(
        self,
        call: Call,
        *,
        name: str | None = None,
        check: Call | None = None,
        peers: Mapping[str, Call] | None = None,
        bytes_moved: int = 0,
        flops: int = 0,
        mean: bool = False,
        graph: bool = True,
        new_shape: Callable[[int], Call] | None = None,
    ) -> None:
        """Time `call`, which takes no arguments.

        name: the row's. The default is the test's id.
        check: raises if the result is wrong. It runs once, before any timing.
        peers: the same work done by others, by their names.
        bytes_moved, flops: the least work that the call must do, which gives the row's floor.
        mean: take the mean of the calls and not their median, for a step whose cost varies with its state.
        graph: replay a CUDA graph of each call, which leaves out the host's time.
        new_shape: given 1, 2, 3..., returns the call on a shape not seen before, for its host time.
        """
        __tracebackhide__ = True
        peers, orders = dict(peers or {}), self._orders
        _refuse_bad_arguments(call, name, peers, {"bytes_moved": bytes_moved, "flops": flops})
        if orders is None:
            call()
            if check:
                check()
            return
        if self._item.config.getoption("kernlane_rank"):
            pytest.fail("bench times one process, so it cannot be used with ranks", pytrace=False)
        peers = peers if orders.peers else {}
        rows = self._item.stash.setdefault(MEASURED, [])
        # Named at once, so that a failure is reported under the row's name.
        rows.append(MeasuredRow(name or self._item.nodeid, mean=bool(mean)))
        if orders.stage is BenchStage.CHECK:
            ours = _first_call(call)
            if check:
                check()
            working, _ = _try_peers(peers)
            rows[-1] = replace(rows[-1], ours=ours, peers=working)
            return
        rest = orders.rests.get(self._item.nodeid, 0)
        watch = DeviceStopwatch(rest, graph=graph) if self._has_card else Stopwatch(rest)
        if orders.stage is BenchStage.COMPARE:
            rows[-1] = replace(rows[-1], ours=CallTimes(samples=watch.samples(call)))
            return
        ours, (working, broken) = watch.in_full(call, new_shape), _try_peers(peers)
        rows[-1] = replace(
            rows[-1],
            ours=ours,
            peers={peer: watch.in_full(peers[peer]) for peer in working},
            broken_peers=broken,
            bytes_moved=int(bytes_moved),
            flops=int(flops),
            rates=card_rates() if self._has_card and (bytes_moved or flops) else None,
        )


class BenchFixture:
    """A pytest plugin that provides the fixture. A project's own fixture of that name wins over it."""

    def __init__(self, job: Job | None) -> None:
        self._job = job

    @pytest.fixture
    def bench(self, request: pytest.FixtureRequest) -> Bench:
        """Call it with the function to time. Outside `kernlane bench`, that runs once and is checked."""
        return Bench(request.node, self._job)


def _first_call(call: Call) -> CallTimes:
    start = time.perf_counter()
    call()
    if fault := gpu.pending_fault():
        raise RuntimeError(fault)
    return CallTimes(first_call_seconds=time.perf_counter() - start)


def _try_peers(peers: Mapping[str, Call]) -> tuple[dict[str, CallTimes], dict[str, str]]:
    """The first calls of those that work, and the others' errors. Another library must not cost the row."""
    working, broken = {}, {}
    for name, peer in peers.items():
        try:
            working[name] = _first_call(peer)
        except Exception as error:
            broken[name] = first_line(f"{type(error).__name__}: {error}")
    return working, broken


def _refuse_bad_arguments(
    call: object, name: object, peers: Mapping[str, object], work: Mapping[str, float]
) -> None:
    __tracebackhide__ = True
    for what, function in {"the call": call, **{f"the peer {n!r}": p for n, p in peers.items()}}.items():
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(f"bench: {what} is a {kind}; pass a function, as in lambda: add(x, y)")
    for label in peers if name is None else (name, *peers):
        if not (isinstance(label, str) and label.strip()):
            raise TypeError(f"bench: a row or a peer is named {label!r}; give it some text as its name")
    for what, amount in work.items():
        if not 0 <= amount < float("inf"):
            raise ValueError(f"bench: {what} must be a finite number, 0 or more, not {amount}")
