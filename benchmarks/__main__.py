"""Run `kernlane bench` on this machine's card and torch."""

import argparse
import os
import sys
import tempfile
from importlib.util import find_spec

from kernlane.cli import main as kernlane

from .case import PEER_MODULES
from .test_rows import ROWS


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="TEXT", help="only the rows whose name has one of these")
    add("--no-peers", action="store_true", help="time only ours; FLA autotunes for minutes")
    add("--against", metavar="REV", help="compare with this commit")
    add("--threshold", metavar="PERCENT", help="a slowdown past it is red")
    add("--out", default="results/bench", help="folder for bench.json")
    arguments = parser.parse_intermixed_args()

    words = [word.lower() for word in arguments.words or [""]]
    unwanted = [row for row in ROWS if not any(word in row.name.lower() for word in words)]
    if unwanted == ROWS:
        parser.error(f"no row matches; the rows are: {'; '.join(row.name for row in ROWS)}")
    given = {name: getattr(arguments, name) for name in ("against", "threshold", "out")}
    flags = ["--engine=host", *(f"--{name}={value}" for name, value in given.items() if value is not None)]
    if arguments.no_peers:
        flags.append("--no-peers")
    elif absent := [name for name, module in PEER_MODULES.items() if not find_spec(module)]:
        print(f"These peers are not installed, and are left out: {', '.join(absent)}", flush=True)

    selection = [f"--deselect=benchmarks/test_rows.py::test_row[{row.id}]" for row in unwanted]
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TRITON_CACHE_DIR"] = empty_cache  # So that a first call really compiles.
        return kernlane(["bench", *flags, "--", *selection])


if __name__ == "__main__":
    sys.exit(main())
