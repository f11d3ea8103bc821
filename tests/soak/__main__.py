"""Kill runs at random, resume each, and check that nothing is lost, left running or wrongly green."""

import argparse
import functools
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from soak.rounds import play


def main():
    parser = argparse.ArgumentParser(prog="./noxw -s soak --", description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="how many kills (default: 200)")
    parser.add_argument("--first", type=int, default=0, help="the number of the first round (default: 0)")
    parser.add_argument("--seed", type=int, default=0, help="with its number, decides a round (default: 0)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="rounds side by side")
    arguments = parser.parse_args()

    started, kills, verdicts, failed = time.monotonic(), Counter(), Counter(), 0
    numbers = range(arguments.first, arguments.first + arguments.rounds)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for number, played in enumerate(
            pool.map(functools.partial(play, arguments.seed), numbers), numbers[0]
        ):
            kills[f"{played.draw.victim} {played.draw.signal.name}"] += 1
            verdicts[played.verdict] += 1
            if played.faults:
                failed += 1
                print(f"round {number}, {played.draw}:", *played.faults, sep="\n    ", flush=True)
            if verdicts.total() % 25 == 0:
                print(
                    f"{verdicts.total()} rounds, {failed} failed, {time.monotonic() - started:.0f} s",
                    flush=True,
                )
    for title, counts in {"kills": kills, "after resuming": verdicts}.items():
        print(f"{title}: {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}")
    print(
        f"{failed} of {len(numbers)} rounds failed; seed {arguments.seed}, {time.monotonic() - started:.0f} s"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
