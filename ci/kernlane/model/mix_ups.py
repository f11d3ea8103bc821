"""Tell whether two processes mean the same parameters by a test's id. All pure.

pytest names most objects by their place in the list, as `config3`. If the list came from a set, or from a
folder's listing, each process may have another order, so that one value runs twice and another never.
"""

from collections.abc import Iterable, Iterator, Mapping

from kernlane.model.plan import Case

# Begins the digest of a value that is known to come from a set.
FROM_SET = "!"


def digests_of(cases: Iterable[Case]) -> dict[str, str]:
    return {case.id: case.digests for case in cases if case.digests}


def mix_up(planned: Mapping[str, str], found: Mapping[str, str]) -> str | None:
    """The complaint, if a value that was planned under one id is found under another.

    Both give the digests of each test's parameters, by its id. A value may be new in each process, as a
    temporary path is. That is no mix-up, unless it is one of a set, whose order it then decides.
    """
    changed = [test for test, digests in planned.items() if found.get(test, digests) != digests]
    present = {value for test in found for value in _values(test, found[test])} if changed else set()
    for test in changed:
        for value in set(_values(test, planned[test])) - set(_values(test, found[test])):
            if value in present or value[2].startswith(FROM_SET):
                return (
                    f"{test} has other parameters in each process, as when they are drawn from a set; "
                    "list them in a fixed order, or give them ids made from their values"
                )
    return None


def _values(test: str, digests: str) -> Iterator[tuple[str, int, str]]:
    function = test.partition("[")[0]
    return ((function, place, digest) for place, digest in enumerate(digests.split()))
