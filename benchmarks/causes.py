"""How much finding the causes adds to a merge of 100,000 cases, in processor time."""

import tempfile
import time
from pathlib import Path

from benchmarks.pipeline import junit_file, run_folder
from kernlane.report.causes import analyse
from kernlane.report.merge import merge


def main() -> None:
    for write in (run_folder, junit_file):
        with tempfile.TemporaryDirectory() as scratch:
            given = write(Path(scratch) / "in", 100_000)
            started = time.process_time()
            matrix = merge([given], Path(scratch) / "out")
            merged = time.process_time()
            analyse.__wrapped__(matrix)  # Again, past its cache.
            causes = time.process_time() - merged
        rest = merged - started - causes
        print(f"{write.__name__:<11} causes {causes:.2f} s, the rest {rest:.1f} s, so {causes / rest:+.0%}")


if __name__ == "__main__":
    main()
